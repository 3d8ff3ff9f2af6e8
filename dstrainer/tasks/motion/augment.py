"""Crop, rotate and recolour several frames in the same way."""

import math
import random

import torch
from torch.nn.functional import affine_grid, grid_sample

from dstrainer.tasks.motion.options import Augmentation

_LUMA = (0.299, 0.587, 0.114)


def augment(
    frames: torch.Tensor,
    size: tuple[int, int],
    ranges: Augmentation,
    rng: random.Random,
    *,
    black_corners: bool = False,
) -> torch.Tensor:
    """Turn uint8 frames (T, 3, H, W) into floats of `size` in [-1, 1].

    Where a rotated crop overhangs the frame, it repeats the border's pixels, or with `black_corners` is black.
    """
    crop = _draw_crop((frames.shape[2], frames.shape[3]), size, ranges, rng)
    grid = affine_grid(crop[None], [1, 1, *size], align_corners=False)
    # As channels of one image, the frames share the work of finding each pixel.
    stacked = frames.flatten(0, 1)[None] / 255
    cropped = grid_sample(stacked, grid, padding_mode="border", align_corners=False).view(len(frames), 3, *size)
    if black_corners:
        inside = grid[0].abs().amax(-1) <= 1
        cropped = cropped * inside
    return _recolour(cropped, ranges, rng) * 2 - 1


def _draw_crop(frame: tuple[int, int], size: tuple[int, int], ranges: Augmentation, rng: random.Random) -> torch.Tensor:
    """Draw the affine map from the output's coordinates to the frame's, both from -1 to 1."""
    frame_height, frame_width = frame
    zoom = min(frame_height / size[0], frame_width / size[1]) * math.sqrt(rng.uniform(*ranges.scale))
    log_aspect = rng.uniform(math.log(ranges.aspect[0]), math.log(ranges.aspect[1]))
    stretch = math.exp(log_aspect / 2)
    height = size[0] * zoom / stretch
    width = size[1] * zoom * stretch
    shrink = min(1.0, frame_height / height, frame_width / width)
    height *= shrink
    width *= shrink
    angle = math.radians(rng.uniform(-ranges.degrees, ranges.degrees))
    cos = math.cos(angle)
    sin = math.sin(angle)
    # Without a range of scales the crop is the central one.
    freedom = 0.0 if ranges.scale[0] == 1 else 1.0
    x = freedom * rng.uniform(-1, 1) * (1 - width / frame_width)
    y = freedom * rng.uniform(-1, 1) * (1 - height / frame_height)
    return torch.tensor(
        [
            [cos * width / frame_width, -sin * height / frame_width, x],
            [sin * width / frame_height, cos * height / frame_height, y],
        ]
    )


def _recolour(frames: torch.Tensor, ranges: Augmentation, rng: random.Random) -> torch.Tensor:
    frames = frames * rng.uniform(*ranges.brightness)
    grey = (frames * frames.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    frames = grey.lerp(frames, rng.uniform(*ranges.saturation))
    # One mean for all the frames: each frame's own would make still parts flicker as others move.
    return grey.mean().lerp(frames, rng.uniform(*ranges.contrast)).clamp(0, 1)
