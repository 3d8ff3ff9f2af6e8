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
    add_position_embedding,
    cell_centres,
    rotary_embedding,
)

# What DINOv2 was trained with.
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_SINUSOIDS = 256


class _DinoNetwork(ModelMixin, ConfigMixin):
    """A network with a DINOv2 of its own: `pretrained`, or else a new one that the exported weights will fill."""

    ignore_for_config: ClassVar[list[str]] = ["pretrained"]

    def __init__(self, dino_config: dict[str, Any], pretrained: nn.Module | None) -> None:
        super().__init__()
        self.dino: Any = pretrained or AutoModel.from_config(AutoConfig.for_model(**dino_config))

    def _patch_tokens(self, frames: torch.Tensor) -> torch.Tensor:
        """Encode frames (N, 3, H, W) in [-1, 1] to DINOv2's tokens (N, rows, columns, width)."""
        patch = self.dino.config.patch_size
        rows = max(1, round(frames.shape[2] / patch))
        columns = max(1, round(frames.shape[3] / patch))
        if frames.shape[2:] != (rows * patch, columns * patch):
            # DINOv2 would drop the last pixels, and its tokens would no longer line up with the latents.
            frames = interpolate(frames, (rows * patch, columns * patch), mode="bilinear", antialias=True)
        mean = frames.new_tensor(_IMAGENET_MEAN).view(3, 1, 1)
        std = frames.new_tensor(_IMAGENET_STD).view(3, 1, 1)
        tokens = self.dino(((frames + 1) / 2 - mean) / std).last_hidden_state
        # The class token and any registers come first.
        return tokens[:, -rows * columns :].unflatten(1, (rows, columns))


class MotionExtractor(_DinoNetwork):
    """Map clips (B, num_frames, 3, H, W) in [-1, 1] to a code for each of their first frames: (B, codes, code_size)."""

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
        code_norm: bool = False,
    ) -> None:
        super().__init__(dino_config, pretrained)
        self.input = nn.Linear(dino_config["hidden_size"], width)
        self.queries = nn.Embedding(codes, width)
        self.blocks = Blocks(ExtractorBlock(width, heads) for _ in range(depth))
        self.output_norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, code_size)
        self.output_rms_norm = nn.RMSNorm(code_size, eps=1e-6) if code_norm else nn.Identity()

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        batch, frames = clips.shape[:2]
        codes = self.config.codes
        device = clips.device
        patches = self.input(self._patch_tokens(clips.flatten(0, 1)))
        _, rows, columns, width = patches.shape
        queries = self.queries(torch.arange(codes, device=device)).expand(batch, -1, -1)
        times = torch.arange(frames, device=device, dtype=torch.float32)
        row_centres = cell_centres(rows, rows, device)
        column_centres = cell_centres(columns, columns, device)
        patch_positions = torch.cartesian_prod(times, row_centres, column_centres)
        # A query stands in the middle of its source frame.
        query_positions = nn.functional.pad(times[:codes, None], (0, 2))
        positions = torch.cat([query_positions, patch_positions])
        tokens = add_position_embedding(torch.cat([queries, patches.reshape(batch, -1, width)], dim=1), positions)
        tokens = self.blocks(tokens, rotary_embedding(positions, width // self.config.heads))
        return self.output_rms_norm(self.output(self.output_norm(tokens[:, :codes])))


class FrameGenerator(_DinoNetwork):
    """Predict the velocity of a noisy latent of the frame that follows a source frame."""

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
        """Encode frames (N, 3, H, W) in [-1, 1] to `forward`'s `source`. Sampling does so once for all its steps."""
        return self._patch_tokens(frames)

    def forward(
        self, noisy: torch.Tensor, times: torch.Tensor, source: torch.Tensor, codes: torch.Tensor, strides: torch.Tensor
    ) -> torch.Tensor:
        """`noisy` is (N, C, h, w). Its time from 0 to 1, and its distance from the source, are (N,) in fp32."""
        patches = pixel_unshuffle(noisy.to(source.dtype), self.config.patch_size)
        rows, columns = patches.shape[2:]
        head_size = self.config.width // self.config.heads

        def grid_positions(grid_rows: int, grid_columns: int) -> torch.Tensor:
            row_centres = cell_centres(grid_rows, rows, noisy.device)
            column_centres = cell_centres(grid_columns, columns, noisy.device)
            return torch.cartesian_prod(row_centres, column_centres)

        # Both grids span the frame, so a token finds the source's token at its own position.
        positions = grid_positions(rows, columns)
        source_positions = grid_positions(source.shape[1], source.shape[2])
        rotation = rotary_embedding(positions, head_size)
        source_rotation = rotary_embedding(source_positions, head_size)
        sinusoids = [get_timestep_embedding(value, _SINUSOIDS) for value in (1000 * times, 100 * strides)]
        condition = silu(self.condition(torch.cat(sinusoids, dim=1).to(source.dtype), codes))
        tokens = add_position_embedding(self.input(patches.flatten(2).transpose(1, 2)), positions)
        tokens = self.blocks(tokens, rotation, source.flatten(1, 2), source_rotation, condition)
        velocity = self.output(self.output_norm(tokens, condition)).transpose(1, 2).unflatten(2, (rows, columns))
        return pixel_shuffle(velocity, self.config.patch_size).float()
