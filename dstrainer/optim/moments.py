"""Optimizer state for a range of one parameter, and conversion between its encodings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn.functional import pad

from dstrainer.errors import UserError
from dstrainer.optim import quantize, quantize_bnb
from dstrainer.optim.quantize import BLOCK

Encoding = Literal["fp32", "host8", "bnb8", "came"]

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
_CODECS = {"host8": quantize, "bnb8": quantize_bnb}


def is_adam(encoding: Encoding | None) -> bool:
    """Whether the state is Adam's two moments. Those encodings convert into each other."""
    return encoding == "fp32" or encoding in _CODECS


def is_elementwise(encoding: Encoding | None) -> bool:
    """Whether any range of a parameter has state of its own. CAME's is factored, and exists only for the whole."""
    return encoding != "came"


def blocks_touched(start: int, stop: int) -> range:
    """The numbers of the quantization blocks that hold elements `start` to `stop`."""
    return range(start // BLOCK, (stop - 1) // BLOCK + 1)


def stored_range(name: str, offset: int, start: int, stop: int) -> tuple[int, int]:
    """Where elements `start` to `stop` of the parameter lie in the tensor `name` of moments that begin at `offset`."""
    if name.endswith("_scales"):
        blocks = blocks_touched(start, stop)
        return blocks.start - offset // BLOCK, blocks.stop - offset // BLOCK
    return start - offset, stop - offset


@dataclass
class Moments:
    """The optimizer state of elements `offset` to `offset + length` of a flattened parameter.

    `fp32` has the tensors `exp_avg` and `exp_avg_sq`. `host8` and `bnb8` have `exp_avg_codes` and `exp_avg_sq_codes`,
    and in `exp_avg_scales` and `exp_avg_sq_scales` one value for each block that the range touches; blocks start at
    multiples of BLOCK within the parameter. `came` has CAME's own tensors and always spans the whole parameter.
    """

    encoding: Encoding
    offset: int
    length: int
    tensors: dict[str, torch.Tensor]

    @classmethod
    def zeros(cls, encoding: Encoding, offset: int, length: int, device: torch.device) -> "Moments":
        """Adam's initial state."""
        if encoding == "fp32":
            return cls(encoding, offset, length, {name: torch.zeros(length, device=device) for name in ADAM_MOMENTS})
        blocks = len(blocks_touched(offset, offset + length))
        first_dtype = torch.int8 if encoding == "host8" else torch.uint8
        tensors = {
            "exp_avg_codes": torch.zeros(length, dtype=first_dtype, device=device),
            "exp_avg_sq_codes": torch.zeros(length, dtype=torch.uint8, device=device),
            "exp_avg_scales": torch.zeros(blocks, device=device),
            "exp_avg_sq_scales": torch.zeros(blocks, device=device),
        }
        return cls(encoding, offset, length, tensors)

    @classmethod
    def encode(cls, encoding: Encoding, offset: int, exp_avg: torch.Tensor, exp_avg_sq: torch.Tensor) -> "Moments":
        """Store fp32 moments that begin at element `offset` of their parameter."""
        length = exp_avg.numel()
        if encoding == "fp32":
            return cls(encoding, offset, length, {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq})
        # Zeros in front put the blocks at the parameter's own boundaries.
        lead = offset % BLOCK
        tensors = _CODECS[encoding].quantize(pad(exp_avg, (lead, 0)), pad(exp_avg_sq, (lead, 0)))
        return cls(encoding, offset - lead, lead + length, tensors).narrow(offset, offset + length)

    @property
    def stop(self) -> int:
        return self.offset + self.length

    def narrow(self, start: int, stop: int) -> "Moments":
        """Views of elements `start` to `stop` of the parameter."""
        if (start, stop) == (self.offset, self.stop):
            return self
        tensors = {}
        for name, tensor in self.tensors.items():
            first, end = stored_range(name, self.offset, start, stop)
            tensors[name] = tensor[first:end]
        return Moments(self.encoding, start, stop - start, tensors)

    def decode(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Adam's first and second moments in fp32."""
        if not is_adam(self.encoding):
            raise UserError("CAME's optimizer state cannot be turned into Adam's moments. Take the weights alone.")
        if self.encoding == "fp32":
            return self.tensors["exp_avg"], self.tensors["exp_avg_sq"]
        lead = self.offset % BLOCK
        aligned = dict(self.tensors)
        for moment in ADAM_MOMENTS:
            aligned[f"{moment}_codes"] = pad(aligned[f"{moment}_codes"], (lead, 0))
        exp_avg, exp_avg_sq = _CODECS[self.encoding].dequantize(aligned)
        return exp_avg[lead:], exp_avg_sq[lead:]

    def fill(self, pieces: Sequence["Moments"]) -> None:
        """Copy in consecutive pieces that cover this range. A block that lies within one piece keeps its bytes."""
        if any(piece.encoding != self.encoding for piece in pieces):
            self._reencode(pieces, self.offset, self.stop)
            return
        for piece in pieces:
            self._copy(piece)
        if self.encoding in _CODECS:
            # The parts of a block that a rank boundary cut have different scales.
            cut_blocks = {piece.offset // BLOCK for piece in pieces[1:] if piece.offset % BLOCK}
            for block in cut_blocks:
                start = max(self.offset, block * BLOCK)
                stop = min(self.stop, (block + 1) * BLOCK)
                self._reencode(pieces, start, stop)

    def _copy(self, piece: "Moments") -> None:
        for name, tensor in self.narrow(piece.offset, piece.stop).tensors.items():
            tensor.copy_(piece.tensors[name].view(tensor.shape))

    def _reencode(self, pieces: Sequence["Moments"], start: int, stop: int) -> None:
        """Set elements `start` to `stop` by decoding the pieces to fp32 and encoding the result."""
        first_moments = []
        second_moments = []
        for piece in pieces:
            if piece.offset < stop and start < piece.stop:
                exp_avg, exp_avg_sq = piece.narrow(max(start, piece.offset), min(stop, piece.stop)).decode()
                first_moments.append(exp_avg)
                second_moments.append(exp_avg_sq)
        self._copy(Moments.encode(self.encoding, start, torch.cat(first_moments), torch.cat(second_moments)))
