"""Self-attention in which a chunk of frames sees itself and earlier frames, cached or not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dstrainer.models.wan.causal_options import Causal

# One layer's keys and values by latent frame, each (batch, heads, tokens, width). The keys are rotated, unless
# positions follow the window.
KeyValueCache = Mapping[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class AttentionContext:
    """All that one layer's attention needs in one call. Wan's block passes it in place of the rotary embedding.

    Gradient checkpointing repeats the call long after the rollout has gone on. It sees the same past then, because the
    past comes with the call and is never written to.
    """

    causal: Causal
    frames: range
    # Each (1, 1, tokens, width / 2): for `frames`, or for the window if positions follow it.
    cos: Tensor
    sin: Tensor
    past: KeyValueCache
    # Receives the keys and values of `frames`.
    record: dict[int, tuple[Tensor, Tensor]] | None = None


class ChunkedAttention:
    """An attention processor. Each chunk gets the keys that it may see, so no mask rules out the fused kernels."""

    def __call__(self, attention: Any, hidden: Tensor, text: None, mask: None, context: AttentionContext) -> Tensor:
        query = attention.norm_q(attention.to_q(hidden)).unflatten(2, (attention.heads, -1))
        key = attention.norm_k(attention.to_k(hidden)).unflatten(2, (attention.heads, -1))
        value = attention.to_v(hidden).unflatten(2, (attention.heads, -1))
        query = query.transpose(1, 2)
        key = key.transpose(1, 2)
        value = value.transpose(1, 2)
        if not context.causal.positions_follow_window:
            query = _apply_rotary(query, context)
            key = _apply_rotary(key, context)
        if context.causal.enabled:
            output = _attend_by_chunk(query, key, value, context)
        else:
            output = scaled_dot_product_attention(query, key, value)
        output = output.transpose(1, 2).flatten(2)
        return attention.to_out[1](attention.to_out[0](output))


def _apply_rotary(heads: Tensor, context: AttentionContext, first_token: int = 0) -> Tensor:
    cos = context.cos.narrow(2, first_token, heads.shape[2])
    sin = context.sin.narrow(2, first_token, heads.shape[2])
    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1)
    return rotated.flatten(-2).type_as(heads)


def _attend_by_chunk(query: Tensor, key: Tensor, value: Tensor, context: AttentionContext) -> Tensor:
    causal = context.causal
    tokens_per_frame = query.shape[2] // len(context.frames)
    frame_pairs = zip(key.split(tokens_per_frame, 2), value.split(tokens_per_frame, 2), strict=True)
    current = dict(zip(context.frames, frame_pairs, strict=True))
    if context.record is not None:
        context.record.update(current)
    cache = {**context.past, **current}
    chunks = causal.chunks(context.frames.start, context.frames.stop)
    outputs = []
    for chunk, queries in zip(chunks, query.split(tokens_per_frame * causal.chunk, 2), strict=True):
        visible_frames = [*causal.past_of(chunk.start), *chunk]
        outputs.append(_attend(queries, [cache[frame] for frame in visible_frames], context))
    return torch.cat(outputs, 2)


def _attend(query: Tensor, window: list[tuple[Tensor, Tensor]], context: AttentionContext) -> Tensor:
    """Attend from a chunk to the frames of its window, of which its own are the last."""
    keys, values = zip(*window, strict=True)
    key = torch.cat(keys, 2)
    if context.causal.positions_follow_window:
        query = _apply_rotary(query, context, key.shape[2] - query.shape[2])
        key = _apply_rotary(key, context)
    return scaled_dot_product_attention(query, key, torch.cat(values, 2))
