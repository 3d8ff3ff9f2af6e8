"""The tensors of a model's files, read one at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import xxhash

from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.checkpoint.originals import Original
from dstrainer.errors import UserError
from dstrainer.tensors.keys import split_key
from dstrainer.tensors.raw_bytes import as_bytes
from dstrainer.utils.text import abridged

_DIGESTED_ELEMENTS = 1 << 14
# ComfyUI's older and newer names for the factor of a layer's fp8 weight.
_SCALES = ("scale_weight", "weight_scale")
# They mark a file or a layer as quantised, or serve only to compute in fp8.
_FP8_NOTES = ("scaled_fp8", "comfy_quant", "scale_input", "input_scale")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    values: Original

    def read(self) -> torch.Tensor:
        return self.values.read(0, math.prod(self.shape)).view(self.shape)

    def rows(self, start: int, stop: int) -> "StoredTensor":
        offset = start * math.prod(self.shape[1:])

        def read(first: int, last: int) -> torch.Tensor:
            return self.values.read(offset + first, offset + last)

        return StoredTensor((stop - start, *self.shape[1:]), Original(self.values.dtype, read))


class Weights:
    """A model's tensors by name. A scaled fp8 weight appears as the fp32 values that it stands for."""

    def __init__(self, tensors: Mapping[str, StoredTensor], *, are_as_stored: bool = False) -> None:
        self.tensors = dict(tensors)
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        # Whether a library that opens the files by itself gets these same tensors.
        self.are_as_stored = are_as_stored

    @classmethod
    def in_files(cls, files: Sequence[Path], without: tuple[str, ...] = ()) -> "Weights":
        """`without` are the beginnings of names that belong to other models in the same files."""
        stored = {}
        for file in files:
            source = open_weights(file)
            if source is None:
                raise UserError(f"{file} is in a format that cannot be read. Give a .safetensors or .pth file.")
            for key, info in source.tensors.items():
                stored[split_key(key)[1]] = StoredTensor(info.shape, Original.in_source(source, key))
        own = {name: tensor for name, tensor in stored.items() if not name.startswith(without)}
        tensors = _with_scales_applied(own, files[0])
        return cls(tensors, are_as_stored=len(tensors) == len(stored))

    def read(self, name: str) -> torch.Tensor:
        return self.tensors[name].read()

    def original(self, name: str) -> Original:
        """A handle from which the tensor can be read again in its stored precision."""
        return self.tensors[name].values

    def digest(self) -> str:
        """Hash the start of every tensor, which reads no gigabytes and does not depend on the sharding."""
        digest = xxhash.xxh3_64()
        for name in sorted(self.tensors):
            elements = min(math.prod(self.shapes[name]), _DIGESTED_ELEMENTS)
            digest.update(f"{name}{self.shapes[name]}".encode())
            digest.update(as_bytes(self.original(name).read(0, elements)))
        return digest.hexdigest()


def _with_scales_applied(stored: dict[str, StoredTensor], file: Path) -> dict[str, StoredTensor]:
    """Multiply each weight by the scale beside it, and leave out all that only describes the quantisation."""
    tensors = dict(stored)
    for name, tensor in stored.items():
        layer, _, kind = name.rpartition(".")
        weight = f"{layer}.weight"
        if kind in _SCALES and weight in stored:
            _check_scale(stored[weight], tensor, f"{weight} in {file}")
            tensors[weight] = _scaled(stored[weight], tensor)
            del tensors[name]
        elif kind in _FP8_NOTES:
            del tensors[name]
    unscaled = [name for name, tensor in tensors.items() if _is_fp8_matrix(name, tensor)]
    if unscaled and len(tensors) < len(stored):
        raise UserError(f"{file} is scaled fp8, but lacks the scales of {abridged(unscaled)}. Give a complete file.")
    return tensors


def _is_fp8_matrix(name: str, tensor: StoredTensor) -> bool:
    dtype = tensor.values.dtype
    return name.endswith(".weight") and len(tensor.shape) == 2 and dtype.is_floating_point and dtype.itemsize == 1


def _check_scale(weight: StoredTensor, scale: StoredTensor, where: str) -> None:
    count = math.prod(scale.shape)
    is_by_row = scale.shape[:1] == weight.shape[:1] == (count,)
    are_floats = weight.values.dtype.is_floating_point and scale.values.dtype.is_floating_point
    if not (are_floats and (count == 1 or is_by_row)):
        raise UserError(
            f"{where} is quantised in a way that cannot be read: {weight.values.dtype} with scales of shape "
            f"{scale.shape}. Give 16-bit weights, or fp8 ones with a scale for each tensor or row."
        )


def _scaled(weight: StoredTensor, scale: StoredTensor) -> StoredTensor:
    return StoredTensor(weight.shape, Original(torch.float32, partial(_read_scaled, weight, scale)))


def _read_scaled(weight: StoredTensor, scale: StoredTensor, start: int, stop: int) -> torch.Tensor:
    factors = scale.read().float().flatten()
    if len(factors) > 1:
        row_length = math.prod(weight.shape[1:])
        factors = factors[torch.arange(start, stop, device="cpu") // row_length]
    return weight.values.read(start, stop).float() * factors
