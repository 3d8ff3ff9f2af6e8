"""The two ends of Wan's forward pass, for networks that have a forward pass of their own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def as_tokens(grid: Tensor) -> Tensor:
    return grid.flatten(2).transpose(1, 2)


def project(head: Any, normalised: Tensor, time: Tensor) -> Tensor:
    """`time` is embedded, for each sample or for each token."""
    shift, scale = (head.scale_shift_table + time.view(len(time), -1, 1, time.shape[-1])).unbind(2)
    return head.proj_out((normalised * (1 + scale) + shift).type_as(time))


def unpatch(tokens: Tensor, grid: Sequence[int], patch: Sequence[int]) -> Tensor:
    cells = tokens.reshape(len(tokens), *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    return cells.reshape(*cells.shape[:2], *(count * size for count, size in zip(grid, patch, strict=True)))
