"""Lend the networks' weights to other values, such as the EMA's, and put them back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dstrainer.tensors.fragment import Fragment


@contextmanager
def weights_restored(fragments: Sequence[Fragment], *, is_gradient_buffer_idle: bool) -> Iterator[None]:
    """A block that may overwrite the fragments' weights. It must have no backward pass."""
    copies = {}
    for fragment in fragments:
        if fragment.weight_holds_master:
            copies[fragment] = _copy_of(fragment.weight, fragment.gradient_buffer if is_gradient_buffer_idle else None)
    try:
        yield
    finally:
        for fragment, copy in copies.items():
            fragment.weight.copy_(copy)
        for fragment in fragments:
            fragment.refresh_weight()


def _copy_of(weight: torch.Tensor, room: torch.Tensor | None) -> torch.Tensor:
    if room is None:
        return weight.to("cpu", copy=True)
    return room.copy_(weight)
