"""Wan's VAE on a video that comes in parts. It is causal, so the results are those for the whole video."""

from collections import defaultdict
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from torch import Tensor

from dstrainer.models.video.vae import Vae, latent_statistics


class VaeStream:
    """One video, encoded or decoded without tiles. diffusers' own methods forget the earlier frames at each call."""

    def __init__(self, vae: Vae) -> None:
        self._vae = vae
        # The last inputs of each causal convolution, by its number.
        self._past: dict[int, Any] = defaultdict(lambda: None)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Encode the next frames (B, 3, T, H, W). The video's first makes a latent frame, and then each `stride` do."""
        stride = self._vae.temporal_stride
        sizes = [stride] * (pixels.shape[2] // stride)
        if not self._past:
            sizes.insert(0, 1)
        with self._vae.on(pixels.device) as vae:
            parts = patchify(pixels.to(vae.dtype), vae.config.patch_size or 1).split(sizes, 2)
            hidden = [vae.encoder(part, feat_cache=self._past, feat_idx=[0]) for part in parts]
            mode = vae.quant_conv(torch.cat(hidden, 2))[:, : self._vae.channels].float()
        mean, std = latent_statistics(vae, mode.device)
        return (mode - mean) / std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Decode the next latent frames."""
        parts = []
        with self._vae.on(latents.device) as vae:
            mean, std = latent_statistics(vae, latents.device)
            for frame in vae.post_quant_conv((latents * std + mean).to(vae.dtype)).split(1, 2):
                parts.append(vae.decoder(frame, feat_cache=self._past, feat_idx=[0], first_chunk=not self._past))
        return unpatchify(torch.cat(parts, 2), vae.config.patch_size or 1).float().clamp(-1, 1)
