"""The transformer that both networks are made of."""

import torch
from diffusers.models.attention import FeedForward
from diffusers.models.embeddings import apply_rotary_emb
from torch import nn
from torch.nn.functional import layer_norm, rms_norm, scaled_dot_product_attention

# The cosines and sines of each token's angles.
Rotation = tuple[torch.Tensor, torch.Tensor]

# Far below a language model's, since an axis is a few dozen tokens long.
_ROPE_BASE = 100.0


def cell_centres(count: int, extent: float, device: torch.device) -> torch.Tensor:
    """The middles of `count` equal cells along an axis of length `extent` that has 0 in its middle."""
    return ((torch.arange(count, device=device, dtype=torch.float32) + 0.5) / count - 0.5) * extent


def rotary_embedding(positions: torch.Tensor, head_size: int) -> Rotation:
    """The rotation for positions (tokens, axes). The axes get equal parts of a head, and the rest is not rotated."""
    pairs = head_size // 2 // positions.shape[1]
    frequencies = _ROPE_BASE ** -(torch.arange(pairs, device=positions.device, dtype=torch.float32) / pairs)
    angles = (positions[..., None] * frequencies).flatten(1).repeat_interleave(2, dim=1)
    angles = nn.functional.pad(angles, (0, head_size - angles.shape[1]))
    return angles.cos(), angles.sin()


def add_position_embedding(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Add absolute positions to the tokens.

    Rotary embeddings tell a token only where others are. A code says where something goes, so it needs its own place.
    """
    cos, sin = rotary_embedding(positions, tokens.shape[-1])
    return tokens + torch.cat([cos[:, 0::2], sin[:, 0::2]], dim=1).to(tokens.dtype)


class ZeroLinear(nn.Linear):
    """A linear layer that starts at zero."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


class AdaptiveNorm(nn.Module):
    """A layer norm whose scale and shift come from a condition, one for each sequence."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = ZeroLinear(width, 2 * width)

    def forward(self, tokens: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        scale, shift = self.modulation(condition)[:, None].chunk(2, dim=-1)
        return torch.addcmul(shift, layer_norm(tokens, tokens.shape[-1:]), 1 + scale)


class Attention(nn.Module):
    """Attention from tokens to a context, with rotary embeddings and QK norm."""

    def __init__(self, width: int, heads: int, context_width: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(context_width or width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(
        self, tokens: torch.Tensor, rotation: Rotation, context: torch.Tensor, context_rotation: Rotation
    ) -> torch.Tensor:
        query = self.query(tokens)
        key, value = self.key_value(context).chunk(2, dim=-1)
        query = self._split_heads(query)
        key = self._split_heads(key)
        value = self._split_heads(value)
        # Queries and keys of a fixed length keep the logits bounded in 16 bits.
        query = apply_rotary_emb(rms_norm(query, query.shape[-1:], eps=1e-6), rotation)
        key = apply_rotary_emb(rms_norm(key, key.shape[-1:], eps=1e-6), context_rotation)
        return self.output(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))

    def _split_heads(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class ExtractorBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.feed_forward = FeedForward(width, activation_fn="gelu")

    def forward(self, tokens: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        normed = self.attention_norm(tokens)
        tokens = tokens + self.attention(normed, rotation, normed, rotation)
        return tokens + self.feed_forward(self.feed_forward_norm(tokens))


class GeneratorBlock(nn.Module):
    def __init__(self, width: int, heads: int, source_width: int) -> None:
        super().__init__()
        self.attention_norm = AdaptiveNorm(width)
        self.attention = Attention(width, heads)
        self.source_norm = AdaptiveNorm(width)
        self.source_attention = Attention(width, heads, source_width)
        self.feed_forward_norm = AdaptiveNorm(width)
        self.feed_forward = FeedForward(width, activation_fn="gelu")

    def forward(
        self,
        tokens: torch.Tensor,
        rotation: Rotation,
        source: torch.Tensor,
        source_rotation: Rotation,
        condition: torch.Tensor,
    ) -> torch.Tensor:
        normed = self.attention_norm(tokens, condition)
        tokens = tokens + self.attention(normed, rotation, normed, rotation)
        tokens = tokens + self.source_attention(self.source_norm(tokens, condition), rotation, source, source_rotation)
        return tokens + self.feed_forward(self.feed_forward_norm(tokens, condition))


class Blocks(nn.ModuleList):
    """Blocks in sequence, which all take the same further arguments."""

    def forward(self, tokens: torch.Tensor, *shared: torch.Tensor | Rotation) -> torch.Tensor:
        for block in self:
            tokens = block(tokens, *shared)
        return tokens
