"""Self-attention in which a chunk of frames sees itself and earlier frames, cached or not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dstrainer.models.wan.causal_options import Causal

# One layer's rotated keys and its values by latent frame, each (batch, heads, tokens, width).
Frames = Mapping[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class AttentionContext:
    """All that one layer's attention needs in one call. Wan's block hands it on in place of the rotary embedding.

    Gradient checkpointing repeats the call long after the rollout has gone on. It sees the same past then, because the
    past comes with the call and is never written to.
    """

    causal: Causal
    frames: range
    cos: Tensor
    sin: Tensor
    past: Frames
    # Receives the keys and values of `frames`.
    record: dict[int, tuple[Tensor, Tensor]] | None = None


class ChunkedAttention:
    """An attention processor. Each chunk gets the keys that it may see, so no mask rules out the fused kernels."""

    def __call__(self, attention: Any, hidden: Tensor, text: None, mask: None, sight: AttentionContext) -> Tensor:
        query = attention.norm_q(attention.to_q(hidden)).unflatten(2, (attention.heads, -1))
        key = attention.norm_k(attention.to_k(hidden)).unflatten(2, (attention.heads, -1))
        value = attention.to_v(hidden).unflatten(2, (attention.heads, -1))
        query, key, value = (each.transpose(1, 2) for each in (_rotated(query, sight), _rotated(key, sight), value))
        attend = _attend_by_chunk if sight.causal.enabled else _attend_to_all
        output = attend(query, key, value, sight).transpose(1, 2).flatten(2)
        return attention.to_out[1](attention.to_out[0](output))


def _rotated(heads: Tensor, sight: AttentionContext) -> Tensor:
    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([even * sight.cos - odd * sight.sin, even * sight.sin + odd * sight.cos], dim=-1)
    return turned.flatten(-2).type_as(heads)


def _attend_to_all(query: Tensor, key: Tensor, value: Tensor, sight: AttentionContext) -> Tensor:
    return scaled_dot_product_attention(query, key, value)


def _attend_by_chunk(query: Tensor, key: Tensor, value: Tensor, sight: AttentionContext) -> Tensor:
    tokens = query.shape[2] // len(sight.frames)
    own = dict(zip(sight.frames, zip(key.split(tokens, 2), value.split(tokens, 2), strict=True), strict=True))
    if sight.record is not None:
        sight.record.update(own)
    known = {**sight.past, **own}
    chunks = sight.causal.chunks(sight.frames.start, sight.frames.stop)
    outputs = []
    for chunk, queries in zip(chunks, query.split(tokens * sight.causal.chunk, 2), strict=True):
        keys, values = zip(*(known[frame] for frame in (*sight.causal.past_of(chunk.start), *chunk)), strict=True)
        outputs.append(scaled_dot_product_attention(queries, torch.cat(keys, 2), torch.cat(values, 2)))
    return torch.cat(outputs, 2)
