"""Weigh each clip's loss by a score, as in Reward-Forcing and LipForcing."""

import math
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.errors import UserError
from dstrainer.tasks.distill.options import LipSync

_DECAY = 0.9


@dataclass
class RewardMean(Callback):
    """The running mean of the steps' scores. The class's name is a key in checkpoints.

    It moves between steps, by the mean of the global batch, so the ranks and micro-batches do not change it.
    """

    value: float | None = None

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        if math.isfinite(metrics.get("reward", math.nan)):
            self._move_towards(metrics["reward"])
        # `reward` is a metric of the student's steps, all of which --log_every may miss.
        if self.value is not None and trainer.step % trainer.config.log_every == 0:
            trainer.log({"reward_mean": self.value})

    def _move_towards(self, score: float) -> None:
        if self.value is None:
            self.value = score
        else:
            self.value = _DECAY * self.value + (1 - _DECAY) * score

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"]


def score_clips(scorer: str, pixels: Tensor, sounds: Sequence[Tensor]) -> Tensor:
    """Call the user's function of this name."""
    try:
        function = pkgutil.resolve_name(scorer)
    except (AttributeError, ImportError, ValueError) as error:
        raise UserError(f"--task.lip_sync.scorer {scorer} cannot be imported: {error}.") from None
    scores = torch.as_tensor(function(pixels, sounds)).to(pixels.device, torch.float32).flatten()
    if len(scores) != len(pixels):
        raise UserError(
            f"--task.lip_sync.scorer {scorer} gave {len(scores)} scores for {len(pixels)} clips. Return one for each."
        )
    return scores


def reward_weights(scores: Tensor, mean: RewardMean, options: LipSync) -> Tensor:
    """The factor on each clip's loss."""
    if options.center_reward:
        # Until there is a mean, no clip is better than another.
        scores = scores - (scores if mean.value is None else mean.value)
    if options.clamp_reward:
        scores = scores.clamp(*options.clamp_reward)
    return (options.reward_scale * scores).exp()
