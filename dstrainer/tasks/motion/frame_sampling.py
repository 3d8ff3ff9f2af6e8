"""Which of a video's frames make a sample."""

import math
import random
from dataclasses import dataclass

from dstrainer.tasks.motion.options import FrameDistance


@dataclass(frozen=True)
class FrameChoice:
    """Indices of the video's own frames. The sources are the clip's first frames, one for each target."""

    clip: list[int]
    targets: list[int]
    # From each source to its target, in strides.
    distances: list[float]


def stride_for(native_fps: float, fps: float) -> int:
    """Native frames from one frame of a clip to the next."""
    return max(1, round(native_fps / fps))


def frames_spanned(num_frames: int, stride: int) -> int:
    return (num_frames - 1) * stride + 1


def choose_frames(
    available: int, native_fps: float, stride: int, num_frames: int, distance: FrameDistance, rng: random.Random
) -> FrameChoice:
    """Draw a clip from `available` frames, and for each source a target at a gamma-distributed distance."""
    start = rng.randint(0, available - frames_spanned(num_frames, stride))
    clip = [start + number * stride for number in range(num_frames)]
    sources = clip[: num_frames - distance.max_strides]
    offsets = range(1, distance.max_strides * stride + 1)
    log_weights = [(distance.shape - 1) * math.log(offset) - distance.rate * offset / native_fps for offset in offsets]
    # Relative to the peak, since the density itself underflows for a slow video.
    peak = max(log_weights)
    weights = [math.exp(log_weight - peak) for log_weight in log_weights]
    drawn = rng.choices(offsets, weights, k=len(sources))
    targets = [source + offset for source, offset in zip(sources, drawn, strict=True)]
    return FrameChoice(clip, targets, [offset / stride for offset in drawn])
