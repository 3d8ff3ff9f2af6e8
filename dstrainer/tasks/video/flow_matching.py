"""Flow matching: x_t = (1 - t) x + t noise, whose velocity is noise - x.

A time is in [0, 1] and in fp32, with one value for each sample (B) or for each of its latent frames (B, T). Random
values are functions of a sample's seed and a purpose, and are drawn on the host, so neither the batch nor the device
changes them.
"""

import math
import random
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import NormalDist
from typing import Literal, TypeVar

import torch
from torch import Tensor

from dstrainer.utils.seeding import derive_seed

Time = TypeVar("Time", float, Tensor)


def shift_time(u: Time, shift: float) -> Time:
    """Move a time toward the noisy end, for a shift above 1."""
    return shift * u / (1 + (shift - 1) * u)


def seeded_rng(seed: int, purpose: str) -> random.Random:
    """A generator of its own for one sample and one purpose."""
    return random.Random(derive_seed(int(seed), purpose))


def draw_times(
    seeds: Sequence[int],
    device: torch.device,
    *,
    shift: float = 1.0,
    distribution: Literal["logit_normal", "uniform"] = "logit_normal",
    purpose: str = "time",
    time_range: tuple[float, float] | None = None,
) -> Tensor:
    """Draw one shifted time for each seed; with `time_range`, from the distribution restricted to that range."""
    rngs = [seeded_rng(seed, purpose) for seed in seeds]
    if time_range is not None:
        times = [_time_within(time_range, rng.random(), shift, distribution) for rng in rngs]
        return torch.tensor(times, dtype=torch.float32, device=device)
    if distribution == "uniform":
        u = torch.tensor([rng.random() for rng in rngs], dtype=torch.float32, device=device)
    else:
        u = torch.tensor([rng.gauss() for rng in rngs], dtype=torch.float32, device=device).sigmoid()
    return shift_time(u, shift)


def _time_within(time_range: tuple[float, float], quantile: float, shift: float, distribution: str) -> float:
    """That quantile of the times within the range."""
    low, high = (shift_time(time, 1 / shift) for time in time_range)
    if distribution == "uniform":
        u = low + quantile * (high - low)
    else:
        below_low = NormalDist().cdf(_logit(low))
        below_high = NormalDist().cdf(_logit(high))
        z = NormalDist().inv_cdf(_off_the_ends(below_low + quantile * (below_high - below_low)))
        u = 1 / (1 + math.exp(-z))
    return min(max(shift_time(u, shift), time_range[0]), time_range[1])


def _logit(u: float) -> float:
    u = _off_the_ends(u)
    return math.log(u / (1 - u))


def _off_the_ends(share: float) -> float:
    return min(max(share, 1e-15), 1 - 1e-15)


def draw_noise(seeds: Sequence[int], shape: Sequence[int], device: torch.device, purpose: str = "noise") -> Tensor:
    """Draw one fp32 tensor of `shape` for each seed, and stack them."""
    noises = []
    for seed in seeds:
        generator = torch.Generator("cpu").manual_seed(derive_seed(int(seed), purpose))
        noises.append(torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu"))
    return torch.stack(noises).to(device)


def broadcast_to_latents(values: Tensor, latents: Tensor) -> Tensor:
    """Shape values for each sample, or for each frame of (B, C, T, H, W), so that they broadcast against `latents`."""
    if values.dim() == 2:
        return values[:, None, :, None, None]
    return values.view(-1, *[1] * (latents.dim() - 1))


def add_noise(x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    t = broadcast_to_latents(t, x)
    return (1 - t) * x + t * noise


def predict_clean(x_t: Tensor, velocity: Tensor, t: Tensor) -> Tensor:
    """Follow the velocity from time `t` straight to time 0."""
    return x_t - broadcast_to_latents(t, x_t) * velocity


def sample_mse(prediction: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each sample's mean squared error, in fp32. `mask` weights the errors, and the mean stays over all of them."""
    errors = (prediction.float() - target.float()).square()
    if mask is not None:
        errors = errors * mask
    return errors.flatten(1).mean(1)


def apply_guidance(conditional: Tensor, unconditional: Tensor, guidance: float | Tensor) -> Tensor:
    """Classifier-free guidance."""
    return unconditional + guidance * (conditional - unconditional)


def schedule(steps: int, shift: float = 1.0) -> list[float]:
    """The `steps + 1` times of sampling, from 1 down to 0."""
    return [shift_time(1 - step / steps, shift) for step in range(steps + 1)]


def euler(velocity: Callable[[Tensor, Tensor], Tensor], noise: Tensor, times: Sequence[float]) -> Tensor:
    """Follow `velocity(x, t)`, with t of shape (B), from the first time to the last."""
    x = noise
    for time, next_time in pairwise(times):
        t = torch.full((len(x),), time, dtype=torch.float32, device=x.device)
        x = x + (next_time - time) * velocity(x, t)
    return x
