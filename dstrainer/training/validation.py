"""When validation runs, and with which weights."""

from collections.abc import Mapping
from typing import Any

from dstrainer.api.callback import TrainerView
from dstrainer.config import ValidationConfig
from dstrainer.training.progress import Progress


class Validator:
    """Keeps track of whether a validation is due. A checkpoint records that, so a stop only puts it off."""

    def __init__(self, config: ValidationConfig, progress: Progress, *, has_data: bool) -> None:
        self._config = config
        self._progress = progress
        self._has_data = has_data
        self._samples_before = progress.position.samples_seen
        self.is_due = False

    @property
    def is_due_at_start(self) -> bool:
        return self.is_due or (self._config.at_start and self._progress.step == 0)

    def note_step(self) -> None:
        """Call after each step and before its callbacks, so that a checkpoint after their failure has `is_due`."""
        progress = self._progress
        samples_seen = progress.position.samples_seen
        samples_apart = self._config.every_epochs * progress.position.epoch_length
        by_epoch = samples_apart > 0 and samples_seen // samples_apart > self._samples_before // samples_apart
        by_step = self._config.every > 0 and progress.step % self._config.every == 0
        self._samples_before = samples_seen
        self.is_due = progress.is_finished or by_epoch or by_step

    def validate(self, trainer: TrainerView) -> None:
        """Evaluate and log, at most once a step. Call on all ranks."""
        if not self._has_data or self._progress.validated_step == self._progress.step:
            self.is_due = False
            return
        # If it fails, the checkpoint that follows leaves it to the resume.
        self.is_due = True
        weights = self._config.weights
        record: dict[str, float] = {}
        if weights != "ema":
            record |= _prefixed("val_", trainer.evaluate())
        if weights != "model":
            with trainer.ema_weights():
                record |= _prefixed("ema_val_" if weights == "both" else "val_", trainer.evaluate())
        trainer.log(record)
        self._progress.validated_step = self._progress.step
        self.is_due = False

    def state_dict(self) -> dict[str, Any]:
        return {"put_off": True} if self.is_due else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_due = state["put_off"]


def _prefixed(prefix: str, means: Mapping[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in means.items()}
