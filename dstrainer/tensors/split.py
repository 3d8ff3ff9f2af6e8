"""fp32 masters in two halves: the bf16 weight, and the 16 bits that it lacks.

The weight is `(bits + 0x8000) >> 16`, so ties round away from zero. With the low 16 bits read as signed, the master is
`(weight << 16) + low`, exactly. Rounding ties to even, as torch does, would need a 17th bit.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dstrainer.tensors.values import Values

_HALF = 0x8000


class Halves(NamedTuple):
    """A range of split masters, in host memory."""

    # bf16 and int16.
    high: torch.Tensor
    low: torch.Tensor

    def joined(self) -> torch.Tensor:
        masters = self.high.view(torch.int16).int().bitwise_left_shift_(16).add_(self.low).view(torch.float32)
        if masters.sum().isnan():
            # A weight that the user has set to zero wraps around to a NaN with its old low half.
            return torch.where(masters.isnan(), self.high.float(), masters)
        return masters


def high_half(masters: torch.Tensor) -> torch.Tensor:
    """The masters in bf16, with ties rounded away from zero."""
    return (masters.view(torch.int32) + _HALF).bitwise_right_shift_(16).short().view(torch.bfloat16)


def low_half(masters: torch.Tensor) -> torch.Tensor:
    return masters.view(torch.int32).short()


def tie_places(masters: torch.Tensor) -> torch.Tensor:
    """The indices of the masters that lie midway between two bf16 values."""
    return (low_half(masters) == -_HALF).nonzero()[:, 0]


@dataclass(eq=False)
class SplitMasters(Values):
    """Writing to these also writes the weights."""

    weight: torch.Tensor
    low: Values

    def __post_init__(self) -> None:
        self.dtype = torch.float32
        self.length = self.low.length

    def read(self, start: int, stop: int) -> torch.Tensor:
        return Halves(self.weight[start:stop].cpu(), self.low.read(start, stop)).joined()

    def write(self, start: int, values: torch.Tensor) -> None:
        # A NaN with all bits set would round to zero.
        masters = values.to("cpu", torch.float32).nan_to_num(math.nan, math.inf, -math.inf)
        self.low.write(start, low_half(masters))
        self.weight[start : start + len(masters)].copy_(high_half(masters))

    def windows(self) -> Iterator[torch.Tensor]:
        # A save must not queue behind the next step's passes.
        stream = nullcontext() if self.weight.is_cpu else torch.Stream(self.weight.device)
        for start, stop in self.ranges():
            with stream:
                window = self.read(start, stop)
            yield window
