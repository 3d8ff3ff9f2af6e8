"""Tiny random models of the other classes that the video tasks read."""

from pathlib import Path

import diffusers
import torch
import transformers
from torch import Tensor


def write_tiny_dino(folder: Path, patch_size: int = 8) -> None:
    config = transformers.Dinov2Config(
        hidden_size=48, num_hidden_layers=3, num_attention_heads=2, mlp_ratio=2, image_size=32, patch_size=patch_size
    )
    transformers.Dinov2Model(config).save_pretrained(folder)


def write_tiny_wav2vec2(folder: Path) -> None:
    widths = {"hidden_size": 32, "intermediate_size": 32, "conv_dim": [8] * 7, "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, num_attention_heads=2, **widths)
    transformers.Wav2Vec2Model(config).save_pretrained(folder)


def write_tiny_autoencoder(folder: Path, frames: Tensor, steps: int) -> None:
    """Write an AutoencoderKL that is trained on frames (N, 3, H, W) in [-1, 1], with latents scaled for them."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = diffusers.AutoencoderKL(
        **blocks, block_out_channels=[8, 8, 16], norm_num_groups=2, mid_block_add_attention=False
    )
    fit_autoencoder(vae, frames, steps, lr=1e-2)
    with torch.no_grad():
        latents = vae.encode(frames[:64]).latent_dist.mode()
    vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
    vae.save_pretrained(folder)


def fit_autoencoder(vae: diffusers.ModelMixin, examples: Tensor, steps: int, lr: float) -> None:
    """Train briefly: enough for what it decodes to show colours and coarse shapes."""
    if not steps:
        return
    optimizer = torch.optim.Adam(vae.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, pct_start=0.1, cycle_momentum=False)
    for _ in range(steps):
        batch = examples[torch.randint(len(examples), (2,))]
        latents = vae.encode(batch).latent_dist.mode()
        loss = torch.nn.functional.mse_loss(vae.decode(latents).sample, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
