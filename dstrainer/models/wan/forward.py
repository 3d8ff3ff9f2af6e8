"""The two ends of Wan's forward pass, for networks that have a forward pass of their own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def as_tokens(grid: Tensor) -> Tensor:
    """Flatten patches (B, width, T, H, W) to tokens (B, T * H * W, width)."""
    return grid.flatten(2).transpose(1, 2)


def project_output(head: Any, normalised: Tensor, time: Tensor) -> Tensor:
    """Modulate the tokens by the time embedding, which is per sample or per token, and project them to patches."""
    shift, scale = (head.scale_shift_table + time.view(len(time), -1, 1, time.shape[-1])).unbind(2)
    return head.proj_out((normalised * (1 + scale) + shift).type_as(time))


def unpatchify(tokens: Tensor, grid: Sequence[int], patch: Sequence[int]) -> Tensor:
    """Lay tokens out on their grid as latents (B, C, T, H, W)."""
    cells = tokens.reshape(len(tokens), *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    sides = [count * size for count, size in zip(grid, patch, strict=True)]
    return cells.reshape(*cells.shape[:2], *sides)
