"""Which checkpoints a run keeps: the newest, the milestones, the best, and what it chose to keep earlier."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dstrainer.api.task import Samples
from dstrainer.checkpoint.retention import Retention
from dstrainer.config import TrainConfig
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)


class RetentionPolicy:
    """`stored_steps` are the checkpoints that the run has as it starts, the newest first."""

    def __init__(self, config: TrainConfig, val_samples: Samples | None, stored_steps: Sequence[int]) -> None:
        self._config = config
        self._val_samples = val_samples
        self._stored_steps = stored_steps
        self.best_step: int | None = None
        self._best_loss = math.inf
        # What the run chose to keep under options that it had earlier: see Retention.
        self._kept_steps: list[int] = []
        self._kept_periods: list[tuple[int, int]] = []

    def note_validation_loss(self, step: int, loss: float) -> None:
        # Step 0 has no checkpoint.
        if self._config.checkpoint.keep_best and step > 0 and loss < self._best_loss:
            self.best_step = step
            self._best_loss = loss

    def retention(self) -> Retention:
        """What the pruning after the next save spares."""
        config = self._config.checkpoint
        steps = list(self._kept_steps)
        if self.best_step:
            steps.append(self.best_step)
        return Retention(config.keep, config.keep_every, steps, list(self._kept_periods))

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self.best_step:
            state |= {"best_step": self.best_step, "best_loss": self._best_loss, "measured_on": self._measured_on()}
        if self._kept_steps or self._kept_periods:
            state |= {"kept_steps": self._kept_steps, "kept_periods": self._kept_periods}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept_steps = list(state.get("kept_steps", []))
        self._kept_periods = [(period, last) for period, last in state.get("kept_periods", [])]
        # The best of another folder is no bar to clear.
        if state.get("best_step") not in self._stored_steps:
            return
        self.best_step = state["best_step"]
        self._best_loss = state["best_loss"]
        if state["measured_on"] != self._measured_on():
            self._retire_best()

    def keep_what_was_kept(self, earlier: Mapping[str, Any], now: Mapping[str, Any], step: int) -> None:
        """See that no change of options removes a checkpoint. `earlier` are the options at the step that is resumed."""
        if any(_differs(earlier.get(name), now.get(name)) for name in ("task", "seed", "precision")):
            self._retire_best()
        config = self._config.checkpoint
        earlier_keep = earlier["checkpoint"]["keep"]
        earlier_period = earlier["checkpoint"]["keep_every"]
        before = self.retention()

        if earlier_period and (not config.keep_every or earlier_period % config.keep_every):
            self._kept_periods.append((earlier_period, step))
        if config.keep and not earlier_keep:
            # It kept every step.
            self._kept_periods.append((1, step))
        elif 0 < config.keep < earlier_keep:
            self._keep(self._stored_steps[:earlier_keep])

        after = self.retention()
        spared = [each for each in self._stored_steps if after.is_milestone(each) and not before.is_milestone(each)]
        if spared:
            logger.warning(
                "The checkpoints of step %s were kept under the earlier options, and stay until you remove them.",
                abridged([str(each) for each in spared]),
            )

    def _keep(self, steps: Sequence[int]) -> None:
        self._kept_steps = sorted({*self._kept_steps, *steps})

    def _retire_best(self) -> None:
        """Keep the best checkpoint for good and look for a new one, since later losses cannot be compared with its."""
        if self.best_step:
            logger.warning(
                "Validation may measure something else now. Step %d stays, as the best before.", self.best_step
            )
            self._keep([self.best_step])
        self.best_step = None
        self._best_loss = math.inf

    def _measured_on(self) -> list[Any]:
        """What a validation loss depends on, beside the task. Checkpoints store this list."""
        config = self._config.validation
        samples = [] if self._val_samples is None else self._val_samples
        return [config.weights == "ema", config.max_samples, len(samples), str(getattr(samples, "fingerprint", ""))]


def _differs(earlier: Any, now: Any) -> bool:
    """An option that the checkpoint's release did not have has not changed."""
    if isinstance(earlier, Mapping) and isinstance(now, Mapping):
        return any(_differs(value, now.get(key)) for key, value in earlier.items())
    return bool(earlier != now)
