"""What `dstrainer demo-data` makes is worth looking at."""

import random

import diffusers
import torch

from dstrainer.demo.clips import moving_shape
from dstrainer.demo.tiny_wan import write_tiny_wan


def test_a_short_fit_of_the_vae_reconstructs_better_than_the_mean_clip(tmp_path):
    draws = random.Random(0)
    clips = torch.stack([moving_shape(draws).video[:, :5] for _ in range(40)])
    seen, unseen = clips.split(32)
    vae = diffusers.AutoencoderKLWan.from_pretrained(write_tiny_wan(tmp_path, "2.1", seen, vae_steps=50) / "vae")
    with torch.no_grad():
        decoded = vae.decode(vae.encode(unseen).latent_dist.mode()).sample
    assert (decoded - unseen).square().mean() < 0.8 * (seen.mean(0) - unseen).square().mean()
