"""Flow matching: x_t = (1 - t) x + t noise, whose velocity is noise - x.

A time is in [0, 1] and in fp32, with one value for each sample (B) or for each of its latent frames (B, T). Random
values are functions of a sample's seed and a purpose, and are drawn on the host, so neither the batch nor the device
changes them.
"""

import random
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from dstrainer.utils.seeding import derive_seed

Time = TypeVar("Time", float, Tensor)

# Wan's transformer takes its time on this scale.
_TIMESTEPS = 1000


def shifted(u: Time, shift: float) -> Time:
    return shift * u / (1 + (shift - 1) * u)


def chooser(seed: int, purpose: str) -> random.Random:
    return random.Random(derive_seed(int(seed), purpose))


def draw_times(
    seeds: Sequence[int],
    device: torch.device,
    *,
    shift: float = 1.0,
    distribution: Literal["logit_normal", "uniform"] = "logit_normal",
    purpose: str = "time",
) -> Tensor:
    choosers = [chooser(seed, purpose) for seed in seeds]
    draws = [each.random() if distribution == "uniform" else each.gauss() for each in choosers]
    u = torch.tensor(draws, dtype=torch.float32, device=device)
    return shifted(u if distribution == "uniform" else u.sigmoid(), shift)


def draw_noise(seeds: Sequence[int], shape: Sequence[int], device: torch.device, purpose: str = "noise") -> Tensor:
    """One fp32 tensor of `shape` for each seed, stacked."""
    generators = (torch.Generator("cpu").manual_seed(derive_seed(int(seed), purpose)) for seed in seeds)
    noises = [torch.randn(tuple(shape), generator=each, dtype=torch.float32, device="cpu") for each in generators]
    return torch.stack(noises).to(device)


def spread(t: Tensor, like: Tensor) -> Tensor:
    """Values for each sample, or for each frame of (B, C, T, H, W), in a shape that broadcasts against `like`."""
    return t[:, None, :, None, None] if t.dim() == 2 else t.view(-1, *[1] * (like.dim() - 1))


def noised(x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    return (1 - spread(t, x)) * x + spread(t, x) * noise


def denoised(x_t: Tensor, velocity: Tensor, t: Tensor) -> Tensor:
    return x_t - spread(t, x_t) * velocity


def sample_mse(prediction: Tensor, target: Tensor) -> Tensor:
    """Each sample's mean squared error, in fp32."""
    return (prediction.float() - target.float()).square().flatten(1).mean(1)


def guided(conditional: Tensor, unconditional: Tensor, guidance: float | Tensor) -> Tensor:
    return unconditional + guidance * (conditional - unconditional)


def schedule(steps: int, shift: float = 1.0) -> list[float]:
    """The `steps + 1` times of sampling, from 1 down to 0."""
    return [shifted(1 - step / steps, shift) for step in range(steps + 1)]


def euler(velocity: Callable[[Tensor, Tensor], Tensor], noise: Tensor, times: Sequence[float]) -> Tensor:
    """Follow `velocity(x, t)`, with t of shape (B), from the first time to the last."""
    x = noise
    for t, following in pairwise(times):
        x = x + (following - t) * velocity(x, torch.full((len(x),), t, dtype=torch.float32, device=x.device))
    return x


def predict(transformer: Any, x: Tensor, t: Tensor, text: Tensor, image: Tensor | None = None, **extra: Any) -> Tensor:
    """A Wan transformer's velocity in fp32. `image` holds CLIP's features."""
    dtype = transformer.proj_out.weight.dtype
    if t.dim() == 2:
        _, patch_height, patch_width = transformer.config.patch_size
        t = t.repeat_interleave((x.shape[3] // patch_height) * (x.shape[4] // patch_width), dim=1)
    return transformer(
        hidden_states=x.to(dtype),
        # In bf16, 999 would become 1000.
        timestep=t.float() * _TIMESTEPS,
        encoder_hidden_states=text.to(dtype),
        encoder_hidden_states_image=None if image is None else image.to(dtype),
        return_dict=False,
        **extra,
    )[0].float()
