"""Lend the networks' weights to other values, such as the EMA's, and put them back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dstrainer.tensors.fragment import Fragment


@contextmanager
def weights_restored(fragments: Sequence[Fragment]) -> Iterator[None]:
    """A block that may overwrite the fragments' weights. It must have no backward pass."""
    copies = {fragment: _copy_of_weight(fragment) for fragment in fragments if fragment.weight_holds_master}
    try:
        yield
    finally:
        for fragment, copy in copies.items():
            fragment.weight.copy_(copy)
        for fragment in fragments:
            fragment.refresh_weight()


def _copy_of_weight(fragment: Fragment) -> torch.Tensor:
    if fragment.gradient_buffer is None:
        return fragment.weight.to("cpu", copy=True)
    return fragment.gradient_buffer.copy_(fragment.weight)
