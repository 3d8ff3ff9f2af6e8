"""How clips are chosen and cut. The docstrings here are text of `--task.help`."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(kw_only=True)
class DataSet:
    """One of several data sets.

    Args:
        path: A manifest, or a folder of clips and images.
        weight: Its share of the samples, relative to the others'. Without weights, each has the share of its size.
        latents: For UnifiedVideoFlow, a folder of latents by row number, to read in place of the videos.
        repeats: Go through it this many times an epoch. Not together with weights.
        num_frames: Frames in its samples; by default the task's.
        height: Their height in pixels; by default the task's.
        width: Their width in pixels; by default the task's.
        masks: For VideoFlow, a folder of loss masks that are named like the clips. With true they come from the data's
            own masks/ folder or `mask` column, if it has one; with false none are used.
    """

    path: str
    weight: float | None = None
    latents: str | None = None
    repeats: int = 1
    num_frames: int | None = None
    height: int | None = None
    width: int | None = None
    masks: bool | str = True


@dataclass(kw_only=True)
class Clips:
    """How a sample is cut from a video.

    Args:
        frames: `stride` takes every stride-th frame, `rate` takes them at fps, `even` spreads them over the video.
        stride: For `stride`.
        fps: For `rate`, and the rate at which sample videos play.
        aspect_buckets: Give each clip the shape of about height x width pixels that is nearest to its own.
        length_buckets: Give a video that is too short, or an image, fewer frames; otherwise it is left out.
        frame_buckets: The only lengths below num_frames that a video may get, such as `[17, 33]`; by default any.
        cuts: Take up to this many samples from a long video, as many as fit without overlap.
        random_start: Start anywhere in the video, and not at its beginning.
        random_crop: Crop anywhere, and not in the middle.
        variants: Give each clip this many fixed draws of what is random, so that they can be cached; 0 draws afresh.
        max_samples: Use only the first so many rows of each data set.
    """

    frames: Literal["stride", "rate", "even"] = "stride"
    stride: int = 1
    fps: float = 16.0
    aspect_buckets: bool = False
    length_buckets: bool = True
    frame_buckets: list[int] = field(default_factory=list)
    cuts: int = 1
    random_start: bool = False
    random_crop: bool = False
    variants: int = 0
    max_samples: int | None = None
