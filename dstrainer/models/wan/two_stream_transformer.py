"""Wan's transformer with a second stream of tokens."""

import functools
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor, nn

from dstrainer.api.task import BuildContext
from dstrainer.models.wan.forward import as_tokens, project_output, unpatchify
from dstrainer.models.wan.modalities import MODALITIES


class PerStreamCrossAttention(WanAttnProcessor):
    """Each half of the tokens attends to its own half of the text."""

    def __call__(self, attention: nn.Module, tokens: Tensor, text: Tensor, *others: Any) -> Tensor:
        # The two streams become two samples of the batch.
        stream_tokens = tokens.reshape(2 * len(tokens), -1, tokens.shape[-1])
        stream_text = text.reshape(2 * len(text), -1, text.shape[-1])
        return super().__call__(attention, stream_tokens, stream_text, *others).reshape(tokens.shape)


class AuxiliaryInput(nn.Module):
    """Embed the auxiliary stream's latents and its modality as tokens."""

    def __init__(self, channels: int, width: int, patch: tuple[int, int, int]) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv3d(channels, width, patch, stride=patch)
        self.linear = nn.Linear(width, width)
        # Not a ParameterDict, which ZeRO-3 cannot follow when the key changes.
        self.modalities = nn.Embedding(len(MODALITIES), width)

    def forward(self, latents: Tensor, modality: Tensor) -> Tensor:
        return self.linear(as_tokens(self.patch_embedding(latents))) + self.modalities(modality)[:, None]


class AuxiliaryHead(nn.Module):
    """The auxiliary stream's counterpart of Wan's output layer."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.proj_out = nn.Linear(width, outputs)
        self.scale_shift_table = nn.Parameter(torch.zeros(1, 2, width))

    def forward(self, normalised: Tensor, time: Tensor) -> Tensor:
        return project_output(self, normalised, time)


class TwoStreamWan(WanTransformer3DModel):
    """Wan on an RGB and an auxiliary stream. Its tensors keep their names; the new ones begin with `auxiliary_`."""

    # diffusers reads a model's options from this signature.
    @functools.wraps(WanTransformer3DModel.__init__)  # type: ignore[misc]
    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        width = self.proj_out.in_features
        self.auxiliary_input = AuxiliaryInput(self.config.in_channels, width, tuple(self.config.patch_size))
        self.auxiliary_head = AuxiliaryHead(width, self.proj_out.out_features)
        for block in self.blocks:
            block.attn2.set_processor(PerStreamCrossAttention())

    @torch.no_grad()
    def start_auxiliary_stream(self, context: BuildContext) -> None:
        """Give the new tensors their first values, once Wan's are loaded."""
        new_input = self.auxiliary_input
        new_head = self.auxiliary_head
        originals = [*self.patch_embedding.parameters(), *self.proj_out.parameters(), self.scale_shift_table]
        copies = [*new_input.patch_embedding.parameters(), *new_head.proj_out.parameters(), new_head.scale_shift_table]
        zeros: list[Any] = [*new_input.linear.parameters(), new_input.modalities.weight]
        with context.gathered([*originals, *copies, *zeros]):
            for copy, original in zip(copies, originals, strict=True):
                copy.copy_(original)
            for parameter in zeros:
                parameter.zero_()

    def forward(
        self, rgb: Tensor, auxiliary: Tensor, t: Tensor, caption: Tensor, modality_prompt: Tensor, modality: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Both streams' velocities. `t` is fp32 in [0, 1], and `modality` holds indices into MODALITIES."""
        dtype = self.proj_out.weight.dtype
        rgb_grid = self.patch_embedding(rgb.to(dtype))
        grid = rgb_grid.shape[2:]
        tokens = torch.cat([as_tokens(rgb_grid), self.auxiliary_input(auxiliary.to(dtype), modality)], dim=1)
        # Positions are those of the two videos side by side. Attention heeds only these, not the tokens' order, so
        # each stream can stay in one piece.
        positions = tuple(
            table.unflatten(1, (-1, 2, grid[2])).transpose(1, 2).flatten(1, 3)
            for table in self.rope(torch.cat([rgb, auxiliary], dim=-1))
        )
        prompts = torch.cat([caption, modality_prompt], dim=1).to(dtype)
        time, modulation, text, _ = self.condition_embedder(1000 * t, prompts)
        shared = (text, modulation.unflatten(1, (6, -1)), positions)
        recompute = self.gradient_checkpointing and torch.is_grad_enabled()
        for block in self.blocks:
            tokens = self._gradient_checkpointing_func(block, tokens, *shared) if recompute else block(tokens, *shared)
        rgb_tokens, auxiliary_tokens = self.norm_out(tokens.float()).chunk(2, dim=1)
        return (
            unpatchify(project_output(self, rgb_tokens, time), grid, self.config.patch_size),
            unpatchify(self.auxiliary_head(auxiliary_tokens, time), grid, self.config.patch_size),
        )
