"""The extractor and the generator. Both are diffusers models, so `from_pretrained` loads their exports."""

from typing import Any, ClassVar

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from torch import nn
from torch.nn.functional import interpolate, pixel_shuffle, pixel_unshuffle, silu
from transformers import AutoConfig, AutoModel

from dstrainer.models.motion.layers import (
    AdaptiveNorm,
    Blocks,
    ExtractorBlock,
    GeneratorBlock,
    ZeroLinear,
    centres,
    rotation_at,
    with_places,
)

# What DINOv2 was trained with.
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SINUSOIDS = 256


class _OnDino(ModelMixin, ConfigMixin):
    """A network with a DINOv2 of its own: `pretrained`, or else a new one that the exported weights will fill."""

    ignore_for_config: ClassVar[list[str]] = ["pretrained"]

    def __init__(self, dino_config: dict[str, Any], pretrained: nn.Module | None) -> None:
        super().__init__()
        self.dino: Any = pretrained or AutoModel.from_config(AutoConfig.for_model(**dino_config))

    def _patch_tokens(self, frames: torch.Tensor) -> torch.Tensor:
        """(N, rows, columns, width) for frames (N, 3, H, W) in [-1, 1]."""
        patch = self.dino.config.patch_size
        rows, columns = (max(1, round(side / patch)) for side in frames.shape[2:])
        if frames.shape[2:] != (rows * patch, columns * patch):
            # DINOv2 would drop the last pixels, and its tokens would no longer line up with the latents.
            frames = interpolate(frames, (rows * patch, columns * patch), mode="bilinear", antialias=True)
        mean, std = (frames.new_tensor(values).view(3, 1, 1) for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        tokens = self.dino(((frames + 1) / 2 - mean) / std).last_hidden_state
        # The class token and any registers come first.
        return tokens[:, -rows * columns :].unflatten(1, (rows, columns))


class MotionExtractor(_OnDino):
    """From clips (B, num_frames, 3, H, W) in [-1, 1], a code for each of their first frames: (B, codes, code_size)."""

    @register_to_config
    def __init__(
        self,
        dino_config: dict[str, Any],
        width: int,
        depth: int,
        heads: int,
        codes: int,
        code_size: int,
        pretrained: nn.Module | None = None,
    ) -> None:
        super().__init__(dino_config, pretrained)
        self.input = nn.Linear(dino_config["hidden_size"], width)
        self.queries = nn.Embedding(codes, width)
        self.blocks = Blocks(ExtractorBlock(width, heads) for _ in range(depth))
        self.output_norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, code_size)

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        (batch, frames), codes, device = clips.shape[:2], self.config.codes, clips.device
        patches = self.input(self._patch_tokens(clips.flatten(0, 1)))
        _, rows, columns, width = patches.shape
        queries = self.queries(torch.arange(codes, device=device)).expand(batch, -1, -1)
        times = torch.arange(frames, device=device, dtype=torch.float32)
        places = torch.cartesian_prod(times, centres(rows, rows, device), centres(columns, columns, device))
        # A query stands in the middle of its source frame.
        places = torch.cat([nn.functional.pad(times[:codes, None], (0, 2)), places])
        tokens = with_places(torch.cat([queries, patches.reshape(batch, -1, width)], dim=1), places)
        tokens = self.blocks(tokens, rotation_at(places, width // self.config.heads))
        return self.output(self.output_norm(tokens[:, :codes]))


class FrameGenerator(_OnDino):
    """The velocity of a noisy latent of the frame that follows a source frame."""

    @register_to_config
    def __init__(
        self,
        dino_config: dict[str, Any],
        width: int,
        depth: int,
        heads: int,
        latent_channels: int,
        patch_size: int,
        code_size: int,
        pretrained: nn.Module | None = None,
    ) -> None:
        super().__init__(dino_config, pretrained)
        self.input = nn.Linear(latent_channels * patch_size**2, width)
        self.condition = TimestepEmbedding(2 * _SINUSOIDS, width, cond_proj_dim=code_size)
        self.blocks = Blocks(GeneratorBlock(width, heads, dino_config["hidden_size"]) for _ in range(depth))
        self.output_norm = AdaptiveNorm(width)
        self.output = ZeroLinear(width, latent_channels * patch_size**2)

    def embed_sources(self, frames: torch.Tensor) -> torch.Tensor:
        """`forward`'s `source` for frames (N, 3, H, W) in [-1, 1]. Sampling needs it once for all its steps."""
        return self._patch_tokens(frames)

    def forward(
        self, noisy: torch.Tensor, times: torch.Tensor, source: torch.Tensor, codes: torch.Tensor, strides: torch.Tensor
    ) -> torch.Tensor:
        """`noisy` is (N, C, h, w). Its time from 0 to 1, and its distance from the source, are (N,) in fp32."""
        patches = pixel_unshuffle(noisy.to(source.dtype), self.config.patch_size)
        (rows, columns), head_size = patches.shape[2:], self.config.width // self.config.heads
        # Both grids span the frame, so a token finds the source's token at its own place.
        places, source_places = (
            torch.cartesian_prod(centres(down, rows, noisy.device), centres(across, columns, noisy.device))
            for down, across in ((rows, columns), source.shape[1:3])
        )
        rotation, source_rotation = rotation_at(places, head_size), rotation_at(source_places, head_size)
        sinusoids = [get_timestep_embedding(value, _SINUSOIDS) for value in (1000 * times, 100 * strides)]
        condition = silu(self.condition(torch.cat(sinusoids, dim=1).to(source.dtype), codes))
        tokens = with_places(self.input(patches.flatten(2).transpose(1, 2)), places)
        tokens = self.blocks(tokens, rotation, source.flatten(1, 2), source_rotation, condition)
        velocity = self.output(self.output_norm(tokens, condition)).transpose(1, 2).unflatten(2, (rows, columns))
        return pixel_shuffle(velocity, self.config.patch_size).float()
