"""The built-in tasks and their option classes. A video task and its libraries load only when it is named."""

import importlib
from importlib.util import find_spec
from typing import Any

from dstrainer.errors import UserError
from dstrainer.tasks.causal_lm import CausalLM, Lora, TextSource

# The video names are public too, but `import *` must work without their extra.
__all__ = ["CausalLM", "Lora", "TextSource"]

# Each name, with its module in this package.
VIDEO_TASKS = {
    "VideoFlow": "video_flow",
    "UnifiedVideoFlow": "unified.task",
    "LatentUpsampler": "upsampler.task",
    "Distill": "distill.task",
    "Motion": "motion.task",
}

# Each option class, with its module.
VIDEO_OPTIONS = {
    "Augmentation": "dstrainer.tasks.motion.options",
    "Causal": "dstrainer.tasks.distill.options",
    "Clips": "dstrainer.data.video.options",
    "DataSet": "dstrainer.data.video.options",
    "FrameDistance": "dstrainer.tasks.motion.options",
    "LipSync": "dstrainer.tasks.distill.options",
    "Noise": "dstrainer.tasks.upsampler.task",
    "Sampling": "dstrainer.tasks.video.options",
    "TaskWeights": "dstrainer.tasks.unified.task",
    "TransformerSize": "dstrainer.tasks.motion.options",
}


def __getattr__(name: str) -> Any:
    if name in VIDEO_TASKS:
        module = f"{__name__}.{VIDEO_TASKS[name]}"
    elif name in VIDEO_OPTIONS:
        module = VIDEO_OPTIONS[name]
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_video_extra(name)
    return getattr(importlib.import_module(module), name)


def require_video_extra(what: str) -> None:
    """Refuse `what` unless the libraries for video are installed."""
    if not all(find_spec(module) for module in ("av", "bs4", "diffusers", "ftfy", "PIL")):
        raise UserError(f"{what} needs the `video` extra: pip install av beautifulsoup4 diffusers ftfy pillow")
