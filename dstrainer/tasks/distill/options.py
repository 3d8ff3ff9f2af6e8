"""The groups of options of `Distill`. The docstrings here are text of `--help`."""

from dataclasses import dataclass

from dstrainer.models.wan.causal_options import Causal

__all__ = ["Causal", "LipSync"]


@dataclass(kw_only=True)
class LipSync:
    """Redraw the mouth in a video to match a sound. `data` is then a list of folders.

    Args:
        enabled: Condition all networks on audio and on the video around the mouth.
        encoder: The frozen wav2vec2 model: a name on the Hugging Face hub, or a folder.
        mask: The box to redraw, as shares of the frame: left, top, right, bottom.
        scorer: A function, as `module.name`, from generated pixels and their sound to a score for each clip. The
            student's loss for the clip is multiplied by exp(2 * score).
    """

    enabled: bool = False
    encoder: str = "facebook/wav2vec2-base-960h"
    mask: tuple[float, float, float, float] = (0.0, 0.5, 1.0, 1.0)
    scorer: str | None = None
