"""Make a clip's low-resolution counterpart. Clips are (C, T, H, W) in [-1, 1], on the host."""

import io
import math
import random
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import conv2d, interpolate, pad


def downscale(clip: Tensor, scale: float) -> Tensor:
    size = [round(side / scale) for side in clip.shape[-2:]]
    return interpolate(clip, size=size, mode="bilinear", antialias=True)


def degrade(clip: Tensor, count: tuple[int, int], rng: random.Random) -> Tensor:
    """Apply some of the degradations in a random order, each at one strength for all frames."""
    for degradation in rng.sample(DEGRADATIONS, rng.randint(*count)):
        clip = degradation(clip, rng).clamp(-1, 1)
    return clip


def blur(clip: Tensor, rng: random.Random) -> Tensor:
    sigma = rng.uniform(0.4, 2.0)
    radius = math.ceil(3 * sigma)
    kernel = (-0.5 * (torch.arange(-radius, radius + 1) / sigma) ** 2).softmax(0)
    planes = pad(clip.flatten(0, 1)[:, None], [radius] * 4, mode="replicate")
    planes = conv2d(planes, kernel.view(1, 1, -1, 1))
    planes = conv2d(planes, kernel.view(1, 1, 1, -1))
    return planes.view(clip.shape)


def noise(clip: Tensor, rng: random.Random) -> Tensor:
    levels = rng.uniform(1, 20)
    generator = torch.Generator().manual_seed(rng.getrandbits(62))
    grain = torch.randn(clip.shape, generator=generator)
    return clip + grain * levels / 127.5


def jpeg(clip: Tensor, rng: random.Random) -> Tensor:
    quality = rng.randint(30, 95)
    frames = []
    for frame in ((clip + 1) * 127.5).round().byte().permute(1, 2, 3, 0).numpy():
        file = io.BytesIO()
        Image.fromarray(frame).save(file, "JPEG", quality=quality)
        frames.append(np.asarray(Image.open(file)))
    return torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2) / 127.5 - 1


def resample(clip: Tensor, rng: random.Random) -> Tensor:
    share = rng.uniform(0.4, 0.9)
    smaller = [math.ceil(side * share) for side in clip.shape[-2:]]
    shrunk = interpolate(clip, size=smaller, mode=rng.choice(["area", "bilinear", "bicubic"]))
    return interpolate(shrunk, size=clip.shape[-2:], mode=rng.choice(["nearest-exact", "bilinear", "bicubic"]))


DEGRADATIONS: list[Callable[[Tensor, random.Random], Tensor]] = [blur, noise, jpeg, resample]
