"""Wan's transformer with a forward pass that can be causal, take audio, and stop halfway."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from dstrainer.models.wan.causal_attention import AttentionContext, ChunkedAttention
from dstrainer.models.wan.causal_options import Causal
from dstrainer.models.wan.forward import as_tokens, project_output, unpatchify

_AUDIO_WIDTH = 256


@dataclass
class CausalContext:
    """Where a call's frames lie in the clip, and each layer's KV cache to read (`past`) and to fill (`record`)."""

    causal: Causal = field(default_factory=Causal)
    first_frame: int = 0
    past: Sequence[dict[int, tuple[Tensor, Tensor]]] = ()
    record: Sequence[dict[int, tuple[Tensor, Tensor]]] = ()


class AudioInput(nn.Module):
    """Project audio features to one vector per latent frame for each of the first blocks. They start at zero."""

    def __init__(self, features: int, width: int, blocks: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.Linear(features, _AUDIO_WIDTH), nn.LayerNorm(_AUDIO_WIDTH))
        self.outputs = nn.ModuleList(nn.Linear(_AUDIO_WIDTH, width) for _ in range(blocks))
        for parameter in self.outputs.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> list[Tensor]:
        projected = self.projection(features)
        return [output(projected) for output in self.outputs]


class Discriminator(nn.Module):
    """Map the teacher's tokens to the logit that they come from a real clip."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_token = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU())
        self.of_clip = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.of_clip(self.of_token(tokens).mean(1)).float().squeeze(1)


class DistilledWan(WanTransformer3DModel):
    """The student, critic or teacher. Wan's tensors keep their names. For lip sync it gets an AudioInput as `audio`."""

    # diffusers reads a model's options from this signature.
    @functools.wraps(WanTransformer3DModel.__init__)  # type: ignore[misc]
    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        for block in self.blocks:
            block.attn1.set_processor(ChunkedAttention())

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        prompt: Tensor,
        audio: Tensor | None = None,
        context: CausalContext | None = None,
        *,
        image: Tensor | None = None,
        halfway: bool = False,
    ) -> Tensor:
        """The velocity in fp32, or with `halfway` the tokens after half of the blocks. `t` is (B) or (B, T)."""
        context = context or CausalContext()
        dtype = self.proj_out.weight.dtype
        grid = self.patch_embedding(x.to(dtype))
        tokens = as_tokens(grid)
        tokens_per_frame = grid.shape[3] * grid.shape[4]
        frames = range(context.first_frame, context.first_frame + grid.shape[2])
        cos, sin = self._rotary_table(x, frames, context.causal)

        # A network without CLIP's input, such as a small critic, sees the first frame in its channels alone.
        image = image.to(dtype) if image is not None and self.config.image_dim else None
        time, modulation, text, image = self.condition_embedder(1000 * t.flatten(), prompt.to(dtype), image)
        if image is not None:
            text = torch.cat([image, text], dim=1)
        modulation = modulation.unflatten(1, (6, -1))
        if t.dim() == 2:
            time = time.unflatten(0, t.shape).repeat_interleave(tokens_per_frame, 1)
            modulation = modulation.unflatten(0, t.shape).repeat_interleave(tokens_per_frame, 1)
        audio_inputs = [] if audio is None else self.audio(audio.to(dtype))

        recompute = self.gradient_checkpointing and torch.is_grad_enabled()
        blocks = self.blocks[: max(1, len(self.blocks) // 2)] if halfway else self.blocks
        for layer, block in enumerate(blocks):
            if layer < len(audio_inputs):
                tokens = tokens + audio_inputs[layer].repeat_interleave(tokens_per_frame, 1)
            past = context.past[layer] if context.past else {}
            record = context.record[layer] if context.record else None
            inputs = (tokens, text, modulation, AttentionContext(context.causal, frames, cos, sin, past, record))
            tokens = self._gradient_checkpointing_func(block, *inputs) if recompute else block(*inputs)
        if halfway:
            return tokens
        patches = project_output(self, self.norm_out(tokens.float()), time)
        return unpatchify(patches, grid.shape[2:], self.config.patch_size).float()

    def _rotary_table(self, x: Tensor, frames: range, causal: Causal) -> tuple[Tensor, Tensor]:
        """The `cos` and `sin` of an AttentionContext."""
        positions = range(min(causal.window, frames.stop)) if causal.positions_follow_window else frames
        # Wan's table starts at position 0, so it is made up to the last one and then cut.
        cos, sin = self.rope(x[:, :, :1].expand(-1, -1, positions.stop, -1, -1))
        first_token = positions.start * cos.shape[1] // positions.stop
        return cos[:, first_token:, :, 0::2].transpose(1, 2), sin[:, first_token:, :, 1::2].transpose(1, 2)
