"""The built-in tasks. Importing this is quick: a video task and its libraries load when it is named."""

import importlib
from typing import Any

from dstrainer.errors import UserError
from dstrainer.tasks.causal_lm import CausalLM, Lora

# The video tasks are public too, but `import *` must work without their extra.
__all__ = ["CausalLM", "Lora"]

VIDEO_TASKS = {
    "VideoFlow": "video_flow",
    "UnifiedVideoFlow": "unified.task",
    "LatentUpsampler": "upsampler.task",
    "Distill": "distill.task",
    "Motion": "motion.task",
}


def __getattr__(name: str) -> Any:
    if name not in VIDEO_TASKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_video_extra(name)
    return getattr(importlib.import_module(f"{__name__}.{VIDEO_TASKS[name]}"), name)


def require_video_extra(what: str) -> None:
    from importlib.util import find_spec

    if not all(map(find_spec, ("av", "bs4", "diffusers", "ftfy", "PIL"))):
        raise UserError(f"{what} needs the `video` extra: pip install av beautifulsoup4 diffusers ftfy pillow")
