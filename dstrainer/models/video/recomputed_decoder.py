"""Recompute the decoder of Wan's VAE block by block, which diffusers cannot.

The decoder takes one latent frame at a time, and each causal convolution leaves its last inputs in a list for the next
frame. A recomputation must see the entries that the first pass saw, so they become a block's inputs and outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# The most entries that one block has in that list.
_ENTRIES = 2


def recompute_blocks(decoder: Any) -> None:
    """From now on a pass with gradients keeps only the blocks' inputs."""
    for module in list(decoder.modules()):
        kind = type(module).__name__
        if kind.endswith(("ResidualBlock", "Resample")):
            module.forward = partial(_causal_forward, module.forward)
        elif kind.endswith("AttentionBlock") or module is decoder.norm_out:
            module.forward = partial(recomputed, module.forward)


def recomputed(function: Callable[..., Any], x: Tensor, *others: Any) -> Any:
    """Call a function that draws no random numbers, and keep only its inputs for the gradient of `x`."""
    if not needs_gradient(x):
        return function(x, *others)
    return checkpoint(function, x, *others, use_reentrant=False, preserve_rng_state=False)


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _causal_forward(forward: Callable[..., Tensor], x: Tensor, feat_cache: list[Any], feat_idx: list[int]) -> Tensor:
    if not needs_gradient(x):
        return forward(x, feat_cache, feat_idx)

    def with_own_entries(x: Tensor, *past: Any) -> tuple[Tensor, list[Any]]:
        entries = list(past)
        used = [0]
        return forward(x, entries, used), entries[: used[0]]

    start = feat_idx[0]
    output, entries = recomputed(with_own_entries, x, *feat_cache[start : start + _ENTRIES])
    feat_cache[start : start + len(entries)] = entries
    feat_idx[0] += len(entries)
    return output
