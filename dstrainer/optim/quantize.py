"""The 8-bit encoding of Adam's moments in plain PyTorch, as docs/optimizer.md defines it.

Checkpoints hold this encoding, so decoding must never change. csrc/encoding.h is the kernel's version.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from dstrainer.errors import UserError

# The number of elements that share a scale. csrc/kernel.h and bitsandbytes use the same.
BLOCK = 256

# `first` and `second` are Adam's moments, exp_avg and exp_avg_sq.
_SMALLEST_SECOND = 2.0**-120
_LARGEST_SECOND = 2.0**127
_SMALLEST_FIRST_SCALE = 2.0**-48
# A block's second moments are rounded to floats whose low `shift` bits are zero.
_FINEST_SHIFT = 8
_COARSEST_SHIFT = 23
_SHIFT_MASK = 31


def layout(length: int) -> dict[str, tuple[torch.dtype, int]]:
    """The dtype and the length of each tensor that encodes `length` elements."""
    blocks = -(-length // BLOCK)
    return {
        "exp_avg_codes": (torch.int8, length),
        "exp_avg_sq_codes": (torch.uint8, length),
        "exp_avg_scales": (torch.float32, blocks),
        "exp_avg_sq_scales": (torch.float32, blocks),
    }


def quantize(exp_avg: Tensor, exp_avg_sq: Tensor) -> dict[str, Tensor]:
    """Encode both moments with rounding to nearest, as flat tensors in blocks from element 0."""
    length = exp_avg.numel()
    if exp_avg_sq.numel() != length:
        raise UserError(f"exp_avg has {length} elements and exp_avg_sq {exp_avg_sq.numel()}. Give a matching pair.")
    first, second = _clamp_to_encodable(_blocks(exp_avg.float()), _blocks(exp_avg_sq.float()))
    second_codes, second_scales = _encode_second(second)
    # The first moment is stored in units of about the second's root, so it is alike across a block.
    ratios = first / _root(_second_bits(second_codes, second_scales))
    first_scales = ratios.abs().amax(dim=1) / 127
    if not (first_scales.isfinite().all() and (exp_avg_sq >= 0).all()):
        raise UserError(
            "exp_avg and exp_avg_sq hold values that AdamW cannot go on from (NaN, an unbounded step or a negative "
            "square). Use the state of an earlier step."
        )
    negligible = first_scales < _SMALLEST_FIRST_SCALE
    first_codes = (ratios / first_scales[:, None]).round_().masked_fill_(negligible[:, None], 0)
    return {
        "exp_avg_codes": first_codes.flatten()[:length].to(torch.int8),
        "exp_avg_sq_codes": second_codes.flatten()[:length].to(torch.uint8),
        "exp_avg_scales": first_scales.masked_fill_(negligible, 0),
        "exp_avg_sq_scales": second_scales,
    }


def dequantize(tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Both moments as flat fp32 tensors: exactly the values that the kernel goes on from."""
    length = tensors["exp_avg_codes"].numel()
    for name, (dtype, count) in layout(length).items():
        if (tensors[name].dtype, tensors[name].numel()) != (dtype, count):
            raise UserError(
                f"{name} has {tensors[name].numel()} elements of {tensors[name].dtype}. "
                f"Give the {count} of {dtype} that belong to these {length} codes."
            )
    second_codes = _blocks(tensors["exp_avg_sq_codes"]).int()
    second = _second_bits(second_codes, tensors["exp_avg_sq_scales"])
    first = _blocks(tensors["exp_avg_codes"]) * tensors["exp_avg_scales"].reshape(-1, 1) * _root(second)
    return first.flatten()[:length], second.view(torch.float32).flatten()[:length]


def _blocks(values: Tensor) -> Tensor:
    """The values as one row for each block, padded with zeros."""
    return torch.nn.functional.pad(values.detach().flatten(), (0, -values.numel() % BLOCK)).view(-1, BLOCK)


def _clamp_to_encodable(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Bring each second moment into the encodable range. It stays zero only beside a first moment of zero."""
    first = first.masked_fill(second > _LARGEST_SECOND, 0)
    idle = (first == 0) & (second == 0)
    return first, second.clamp(_SMALLEST_SECOND, _LARGEST_SECOND).masked_fill_(idle, 0)


def _encode_second(second: Tensor) -> tuple[Tensor, Tensor]:
    """Round the bits of each block to the finest grid whose 255 points span those that are not zero."""
    bits = second.view(torch.int32)
    zero = bits == 0
    high = bits.amax(dim=1, keepdim=True)
    low = torch.where(zero, high, bits).amin(dim=1, keepdim=True)
    shifts = torch.arange(_FINEST_SHIFT, _COARSEST_SHIFT, dtype=torch.int32, device=bits.device)
    # For each block and shift: whether 255 grid points fail to reach from `low` to `high`.
    too_fine = ((high - 1) >> shifts) + 1 - (low >> shifts) > 254
    shift = _FINEST_SHIFT + too_fine.sum(dim=1, keepdim=True, dtype=torch.int32)
    lowest = low >> shift << shift
    codes = ((bits - lowest + (1 << (shift - 1))) >> shift) + 1
    # The scale is a bit pattern, and not a number: the grid's first point, with the shift in its low bits.
    scales = (lowest | shift).masked_fill_(high == 0, 0)
    return codes.masked_fill_(zero, 0), scales.flatten().view(torch.float32)


def _second_bits(codes: Tensor, scales: Tensor) -> Tensor:
    """Decode the second moments to the bits of their fp32 values."""
    scale_bits = scales.reshape(-1, 1).view(torch.int32)
    lowest = scale_bits & ~_SHIFT_MASK
    shift = scale_bits & _SHIFT_MASK
    return (lowest + ((codes - 1) << shift)).masked_fill_(codes == 0, 0)


def _root(second_bits: Tensor) -> Tensor:
    """A power of two within a factor of √2 of the second moment's square root."""
    return (((second_bits >> 24) + 64) << 23).view(torch.float32)
