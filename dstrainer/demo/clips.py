"""Synthetic clips, as floats (3, T, H, W) in [-1, 1]."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

SIDE = 32
FPS = 12
SAMPLE_RATE = 16_000
_COLOURS = {"red": (1, -0.8, -0.8), "green": (-0.8, 1, -0.8), "blue": (-0.8, -0.6, 1), "yellow": (1, 1, -0.8)}
_DIRECTIONS = {"right": (1, 0), "left": (-1, 0), "down": (0, 1), "up": (0, -1)}
_Y, _X = torch.meshgrid(torch.linspace(-1, 1, SIDE), torch.linspace(-1, 1, SIDE), indexing="ij")


@dataclass
class Scene:
    caption: str
    video: Tensor
    # The depth map, or the sound.
    companion: Tensor


def moving_shape(rng: random.Random, frames: int = 17) -> Scene:
    """A disc or a square that crosses the frame, with its depth map."""
    colour = rng.choice(list(_COLOURS))
    shape = rng.choice(["disc", "square"])
    direction = rng.choice(list(_DIRECTIONS))
    right, down = _DIRECTIONS[direction]
    aside = rng.uniform(-0.3, 0.3)
    along = torch.linspace(-0.6, 0.6, frames)[:, None, None]
    x = _X - right * along - down * aside
    y = _Y - down * along - right * aside
    distance = torch.hypot(x, y) if shape == "disc" else torch.maximum(x.abs(), y.abs())
    inside = _soft_edge(0.42 - distance)
    depth = (1.6 * inside - 0.8).expand(3, -1, -1, -1)
    return Scene(f"a {colour} {shape} moves {direction}", _paint(inside, _COLOURS[colour]), depth)


def speaker(rng: random.Random, frames: int = 17) -> Scene:
    """A face whose mouth is open while there is a tone. Each syllable is a latent frame long."""
    colour = rng.choice(list(_COLOURS))
    syllables = torch.tensor([float(rng.random() < 0.5) for _ in range(frames // 4 + 1)])
    # The first latent frame holds one frame, and each of the others four.
    loudness = syllables.repeat_interleave(4)[3 : 3 + frames]
    mouth = _soft_edge(0.04 + 0.36 * loudness[:, None, None] - (_Y - 0.5).abs()) * _soft_edge(0.7 - _X.abs())
    eyes = _soft_edge(0.16 - torch.hypot(_X.abs() - 0.4, _Y + 0.4))
    time = torch.arange(frames * SAMPLE_RATE // FPS) / SAMPLE_RATE
    tone = sum(torch.sin(2 * math.pi * pitch * time) for pitch in (140, 700, 1100)) * loudness[(time * FPS).long()]
    return Scene(f"a {colour} face speaks", _paint((1 - mouth) * (1 - eyes), _COLOURS[colour]), 0.25 * tone)


def _soft_edge(distance: Tensor) -> Tensor:
    """The share of each pixel that lies inside an edge, from its signed distance to the edge."""
    return (distance * SIDE / 2 + 0.5).clamp(0, 1)


def _paint(cover: Tensor, colour: tuple[float, float, float]) -> Tensor:
    return torch.lerp(torch.tensor(-0.9), torch.tensor(colour).view(3, 1, 1, 1), cover)
