"""The VAE of Wan, which other families use too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dstrainer.data.video.encode import to_float
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import load_diffusers, plain_context
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.options import ModelOptions


class Vae(FrozenEncoder):
    """Wan's VAE, in fp32, between pixels (B, 3, T, H, W) in [-1, 1] and normalised latents, `batch_size` at a time."""

    # In diffusers. Qwen-Image's is the same network under another name.
    class_name = "AutoencoderKLWan"

    def __init__(self, component: Component, options: ModelOptions) -> None:
        super().__init__(component, offload=options.offload_encoders)
        self.options = options
        self.batch_size = options.vae_batch_size
        config = component.config_of(self.class_name)
        self.channels: int = config.get("z_dim", 16)
        # From the layers: the first configs state no scale factors.
        downsamplings = len(config.get("dim_mult", range(4))) - 1
        self.spatial_stride: int = 2**downsamplings * (config.get("patch_size") or 1)
        self.temporal_stride: int = 2 ** sum(config.get("temperal_downsample", (True, True)))

    def load(self, device: torch.device) -> nn.Module:
        import diffusers

        return load_diffusers(getattr(diffusers, self.class_name), self.component, plain_context())

    def build_from_config(self) -> nn.Module:
        import diffusers

        return getattr(diffusers, self.class_name).from_config(self.component.config)

    def latent_shape(self, num_frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        frames = (num_frames - 1) // self.temporal_stride + 1
        return self.channels, frames, height // self.spatial_stride, width // self.spatial_stride

    def encode_each(self, inputs: Sequence[tuple[Tensor, Tensor | None]], device: torch.device) -> list[Tensor]:
        """Encode clips, each given as its uint8 pixels and a mask of those to keep, or None for all."""
        clips = []
        for pixels, mask in inputs:
            clip = to_float(pixels.to(device))
            if mask is not None:
                clip = clip * mask.to(device)
            clips.append(clip)
        return list(self.encode(torch.stack(clips)))

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Encode to the posterior's mode."""
        with self.on(pixels.device) as vae:
            latents = torch.cat([vae.encode(part).latent_dist.mode() for part in pixels.float().split(self.batch_size)])
            mean, std = _latent_mean_and_std(vae, latents)
        return (latents - mean) / std

    def decode(self, latents: Tensor) -> Tensor:
        """Decode to pixels. Gradients pass through, and the decoder's activations are recomputed for them."""
        parts = latents.float().split(self.batch_size)
        if not (latents.requires_grad and torch.is_grad_enabled()):
            with self.on(latents.device):
                return torch.cat([self._decode(part) for part in parts])
        # The backward pass needs the weights where they were, so the module stays on the device from now on.
        self.offload = False
        return torch.cat([checkpoint(self._decode, part, use_reentrant=False) for part in parts])

    def _decode(self, latents: Tensor) -> Tensor:
        with self.on(latents.device) as vae:
            mean, std = _latent_mean_and_std(vae, latents)
            return vae.decode(latents * std + mean).sample


def _latent_mean_and_std(vae: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    mean = like.new_tensor(vae.config["latents_mean"]).view(-1, 1, 1, 1)
    std = like.new_tensor(vae.config["latents_std"]).view(-1, 1, 1, 1)
    return mean, std
