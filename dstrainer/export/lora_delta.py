"""Add a LoRA product to a weight, a few rows at a time."""

import functools
from dataclasses import dataclass

import torch

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.source import Source


@dataclass(frozen=True)
class LoraDelta:
    """What LoRA adds to a weight: `scale` times the product of the tensors with the keys `b` and `a`."""

    a: str
    b: str
    scale: float
    transposed: bool
    # Fused experts are a stack of matrices, each with factors of its own.
    experts: int = 1

    def added_to(self, weight: LazyTensor, source: Source, ema: bool) -> LazyTensor:
        """The merged weight, which is read in fp32."""
        factors = _Factors(self, source, ema)

        def read(start: int, stop: int) -> torch.Tensor:
            return factors.product(start, stop).mul_(self.scale).add_(weight.read(start, stop))

        return LazyTensor(weight.shape, torch.float32, read)


@dataclass(frozen=True, eq=False)
class _Factors:
    delta: LoraDelta
    source: Source
    ema: bool

    def product(self, start: int, stop: int) -> torch.Tensor:
        """A flat range of the product."""
        left, right = _latest_matrices(self)
        height = left.shape[1]
        width = right.shape[2]
        first_row = start // width
        end_row = -(-stop // width)
        blocks = []
        for expert in range(first_row // height, -(-end_row // height)):
            offset = expert * height
            rows = left[expert, max(first_row - offset, 0) : end_row - offset]
            blocks.append(rows @ right[expert])
        return torch.cat(blocks).view(-1)[start - first_row * width : stop - first_row * width]

    def matrix(self, key: str) -> torch.Tensor:
        return LazyTensor.in_source(self.source, key, ema=self.ema).whole().float().flatten(1)


@functools.lru_cache(maxsize=1)
def _latest_matrices(factors: _Factors) -> tuple[torch.Tensor, torch.Tensor]:
    """Two stacks with a matrix for each expert, whose products have the weight's rows."""
    delta = factors.delta
    # peft orders A's rows by expert and then by rank, and B's columns the other way round.
    a = factors.matrix(delta.a).unflatten(0, (delta.experts, -1))
    b = factors.matrix(delta.b).unflatten(1, (-1, delta.experts)).permute(2, 0, 1)
    return (a.mT, b.mT) if delta.transposed else (b, a)
