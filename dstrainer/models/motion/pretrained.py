"""The two models that Motion starts from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import load_transformers
from dstrainer.models.video.encoders import FrozenEncoder


def load_dino(component: Component, context: BuildContext, trained_blocks: int) -> Any:
    """Load a DINOv2, with or without registers, that is frozen but for its last `trained_blocks` blocks."""
    from transformers import AutoConfig, AutoModel

    if not str(component.config.get("model_type")).startswith("dinov2"):
        raise UserError(f"{component} is not a DINOv2. Give one, such as facebook/dinov2-small.")
    if context.shapes_only:
        dino = AutoModel.from_config(AutoConfig.for_model(**component.config), dtype=context.dtype)
    else:
        dino = load_transformers(AutoModel, component, context.dtype)
    dino.requires_grad_(False)
    for block in list(dino.encoder.layer)[::-1][:trained_blocks]:
        block.requires_grad_(True)
    return dino


class ImageAutoencoder(FrozenEncoder):
    """An AutoencoderKL or AutoencoderTiny, between frames (N, 3, H, W) in [-1, 1] and latents of variance near 1."""

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        config = component.config
        self._class_name = str(config.get("_class_name", "no model of diffusers"))
        if self._class_name == "AutoencoderKL":
            levels = config["block_out_channels"]
            self._scale = config.get("scaling_factor", 0.18215)
        elif self._class_name == "AutoencoderTiny":
            levels = config["encoder_block_out_channels"]
            self._scale = config.get("scaling_factor", 1.0)
        else:
            raise UserError(f"{component} holds {self._class_name}. Give one with AutoencoderKL or AutoencoderTiny.")
        self.channels: int = config["latent_channels"]
        self.stride: int = 2 ** (len(levels) - 1)
        self._shift = config.get("shift_factor") or 0.0

    @property
    def _model_class(self) -> Any:
        import diffusers

        return getattr(diffusers, self._class_name)

    def load(self, device: torch.device) -> nn.Module:
        # diffusers' own loader, since the published weights have the tensor names of an older version.
        folder = self.component.weight_files()[0].parent
        with self.component.loading("weights"):
            return self._model_class.from_pretrained(folder)

    def build_from_config(self) -> nn.Module:
        return self._model_class.from_config(self.component.config)

    @torch.no_grad()
    def encode_each(self, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        with self.on(device) as vae:
            return [self._encode(vae, frames) for frames in inputs]

    def _encode(self, vae: Any, frames: Tensor) -> Tensor:
        encoded = vae.encode(frames)
        # The tiny one has no posterior.
        latents = encoded.latents if self._class_name == "AutoencoderTiny" else encoded.latent_dist.mode()
        return (latents - self._shift) * self._scale

    def decode(self, latents: Tensor) -> Tensor:
        with self.on(latents.device) as vae:
            return vae.decode(latents / self._scale + self._shift).sample.clamp(-1, 1)
