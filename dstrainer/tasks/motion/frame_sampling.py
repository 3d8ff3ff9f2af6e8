"""Which of a video's frames make a sample."""

import math
import random
from dataclasses import dataclass

from dstrainer.tasks.motion.options import FrameDistance


@dataclass(frozen=True)
class FrameChoice:
    """Numbers of native frames. The sources are the clip's first frames, one for each target."""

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
    available: int, native_fps: float, stride: int, num_frames: int, distance: FrameDistance, draws: random.Random
) -> FrameChoice:
    start = draws.randint(0, available - frames_spanned(num_frames, stride))
    clip = [start + number * stride for number in range(num_frames)]
    sources = clip[: num_frames - distance.max_strides]
    steps = range(1, distance.max_strides * stride + 1)
    logs = [(distance.shape - 1) * math.log(step) - distance.rate * step / native_fps for step in steps]
    # Relative to the peak, since the density itself underflows for a slow video.
    peak = max(logs)
    drawn = draws.choices(steps, [math.exp(log - peak) for log in logs], k=len(sources))
    targets = [source + step for source, step in zip(sources, drawn, strict=True)]
    return FrameChoice(clip, targets, [step / stride for step in drawn])
