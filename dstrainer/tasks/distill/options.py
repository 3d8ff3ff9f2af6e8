"""The groups of options of `Distill`. The docstrings here are text of `--help`."""

import math
from dataclasses import dataclass
from typing import Literal

from dstrainer.errors import UserError, require
from dstrainer.models.wan.causal_options import Causal

__all__ = ["Causal", "LipSync"]


@dataclass(kw_only=True)
class LipSync:
    """Redraw the mouth in a video to match a sound. `data` is then a list of folders.

    Args:
        enabled: Condition all networks on audio and on the video around the mouth.
        encoder: The frozen wav2vec2 model: a name on the Hugging Face hub, or a folder.
        features: `last` takes wav2vec2's last layer. `all` takes LipForcing's 14 outputs, at the video's frame rate.
        mask: The box to redraw, as shares of the frame: left, top, right, bottom.
        mask_image: In place of the box, an image that is black where the frame is redrawn and white elsewhere.
        scorer: A function, as `module.name`, from generated pixels and their sound to a score for each clip. The
            student's loss for the clip is multiplied by exp(reward_scale * score).
        reward_scale: See scorer.
        center_reward: First subtract a running mean of the earlier steps' scores.
        clamp_reward: Then keep the score within this range, such as `[-1, 1]`.
    """

    enabled: bool = False
    encoder: str = "facebook/wav2vec2-base-960h"
    features: Literal["last", "all"] = "last"
    mask: tuple[float, float, float, float] = (0.0, 0.5, 1.0, 1.0)
    mask_image: str | None = None
    scorer: str | None = None
    reward_scale: float = 2.0
    center_reward: bool = False
    clamp_reward: tuple[float, float] | None = None

    def check(self) -> None:
        left, top, right, bottom = self.mask
        is_box = 0 <= left < right <= 1 and 0 <= top < bottom <= 1
        require(is_box, "task.lip_sync.mask", self.mask, "a box within 0 to 1")
        require(0 <= self.reward_scale < math.inf, "task.lip_sync.reward_scale", self.reward_scale, "0 or more")
        clamp = self.clamp_reward
        require(clamp is None or clamp[0] < clamp[1], "task.lip_sync.clamp_reward", clamp, "a range [low, high]")
        if self.mask_image and tuple(self.mask) != LipSync.mask:
            raise UserError("--task.lip_sync.mask and --task.lip_sync.mask_image are both set. Give one of them.")
        self._require_for("enabled", "features", "mask_image")
        self._require_for("scorer", "reward_scale", "center_reward", "clamp_reward")

    def _require_for(self, needed: str, *options: str) -> None:
        for option in options:
            if getattr(self, option) != getattr(LipSync, option) and not getattr(self, needed):
                raise UserError(f"--task.lip_sync.{option} needs --task.lip_sync.{needed}. Set both or neither.")
