"""The VAE of Wan, which other families use too."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from dstrainer.data.video.encode import to_float
from dstrainer.errors import require
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import load_diffusers, plain_context
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.video.recomputed_decoder import needs_gradient, recompute_blocks, recomputed


class Vae(FrozenEncoder):
    """Wan's VAE, between fp32 pixels (B, 3, T, H, W) in [-1, 1] and normalised latents, `batch_size` at a time."""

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
        self._patch_size: int = config.get("patch_size") or 1
        self.spatial_stride: int = 2**downsamplings * self._patch_size
        self.temporal_stride: int = 2 ** sum(config.get("temperal_downsample", (True, True)))
        self.dtype = torch.bfloat16 if options.vae_precision == "bf16" else torch.float32
        self.bytes_per_parameter = self.dtype.itemsize
        self.tile = options.vae_tile
        stride = self.spatial_stride
        tile_fits = self.tile is None or (self.tile % stride == 0 and self.tile >= 2 * stride)
        require(tile_fits, "task.vae_tile", self.tile, f"a multiple of {stride}, and at least {2 * stride}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_weightless"}

    @property
    def digest(self) -> str:
        if self.dtype == torch.float32 and self.tile is None:
            return self.component.digest
        return xxhash.xxh3_64_hexdigest(f"{self.component.digest} {self.options.vae_precision} {self.tile}".encode())

    def load(self, device: torch.device) -> nn.Module:
        import diffusers

        return load_diffusers(getattr(diffusers, self.class_name), self.component, plain_context(dtype=self.dtype))

    def _prepare(self, module: nn.Module, device: torch.device) -> nn.Module:
        recompute_blocks(module.decoder)
        return module

    def build_from_config(self) -> nn.Module:
        import diffusers

        return getattr(diffusers, self.class_name).from_config(self.component.config)

    def latent_shape(self, num_frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        frames = (num_frames - 1) // self.temporal_stride + 1
        return self.channels, frames, height // self.spatial_stride, width // self.spatial_stride

    def encode_each(self, inputs: Sequence[tuple[Tensor, Tensor | None]], device: torch.device) -> list[Tensor]:
        """Encode clips, each given as its uint8 pixels and a mask of those to keep, or None for all."""
        latents: list[Tensor] = []
        with self.on(device):
            for start in range(0, len(inputs), self.batch_size):
                part = inputs[start : start + self.batch_size]
                latents.extend(self.encode(torch.stack([_shown(pixels, mask, device) for pixels, mask in part])))
        return latents

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Encode to the posterior's mode."""
        with self._beside(pixels) as vae:
            # diffusers measures the encoder's tiles after it has joined the pixels to patches.
            self._set_tiles(vae, self.spatial_stride // self._patch_size)
            parts = [vae.encode(part.to(self.dtype)).latent_dist.mode() for part in pixels.split(self.batch_size)]
            mean, std = latent_statistics(vae, pixels.device)
        return (torch.cat(parts).float() - mean) / std

    def decode(self, latents: Tensor) -> Tensor:
        """Decode to pixels. Gradients pass through, and the decoder is recomputed for them block by block."""
        if needs_gradient(latents):
            # The backward pass needs the weights where they were, so the module stays on the device from now on.
            self.offload = False
        parts = latents.float().split(self.batch_size)
        if len(parts) == 1:
            return self._decode(parts[0])
        with self._beside(latents):
            # So that the blocks' inputs are kept for one part at a time.
            return torch.cat([recomputed(self._decode, part) for part in parts])

    def _decode(self, latents: Tensor) -> Tensor:
        with self._beside(latents) as vae:
            self._set_tiles(vae, self.spatial_stride)
            mean, std = latent_statistics(vae, latents.device)
            try:
                return vae.decode((latents * std + mean).to(self.dtype)).sample.float()
            finally:
                # A recomputation is cut short before the decoder drops its last frames.
                vae.clear_cache()

    def _beside(self, tensor: Tensor) -> AbstractContextManager[Any]:
        """The module on the tensor's device. A plan's fake tensors get one without weights."""
        return nullcontext(self._weightless) if isinstance(tensor, FakeTensor) else self.on(tensor.device)

    @cached_property
    def _weightless(self) -> nn.Module:
        # Building it is no part of what the plan traces.
        with _disable_current_modes():
            # diffusers' own `to` warns of every cast.
            module = nn.Module.to(self._skeleton(), self.dtype).requires_grad_(False).eval()
        return self._prepare(module, torch.device("meta"))

    def _set_tiles(self, vae: Any, pixels_per_latent: int) -> None:
        """Tiles overlap by a quarter, as diffusers' own do."""
        if self.tile is None:
            return
        side = self.tile // self.spatial_stride
        step = side - max(1, side // 4)
        vae.spatial_compression_ratio = self.spatial_stride
        vae.enable_tiling(*(pixels_per_latent * length for length in (side, side, step, step)))


def _shown(pixels: Tensor, mask: Tensor | None, device: torch.device) -> Tensor:
    clip = to_float(pixels.to(device))
    return clip if mask is None else clip * mask.to(device)


def latent_statistics(vae: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each channel of a diffusers VAE's latents."""
    mean = torch.tensor(vae.config["latents_mean"], dtype=torch.float32, device=device).view(-1, 1, 1, 1)
    std = torch.tensor(vae.config["latents_std"], dtype=torch.float32, device=device).view(-1, 1, 1, 1)
    return mean, std
