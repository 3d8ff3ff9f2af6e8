"""When validation runs, and with which weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.training.state import Run


@dataclass
class Validation(Callback):
    run: Run
    _samples_before: int = 0
    _put_off: bool = False

    def on_start(self, trainer: TrainerView) -> None:
        self._samples_before = self.run.progress.samples_seen
        if self._put_off or (self.run.config.validation.at_start and trainer.step == 0):
            self.validate(trainer)

    def note_step(self) -> None:
        """Before any callback of the step: if one fails, the checkpoint that follows says that a validation is due."""
        config, progress = self.run.config.validation, self.run.progress
        period = config.every_epochs * len(self.run.train_data.samples)
        by_epoch = period and progress.samples_seen // period > self._samples_before // period
        self._samples_before = progress.samples_seen
        self._put_off = bool(self.run.is_finished or by_epoch or (config.every and progress.step % config.every == 0))

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        if self._put_off and not self.run.preempted_by:
            self.validate(trainer)

    def validate(self, trainer: TrainerView) -> None:
        """At most once a step."""
        self._put_off = False
        if self.run.val_data is None or self.run.progress.validated_step == trainer.step:
            return
        # If it fails, the checkpoint that follows leaves it to the resume.
        self._put_off = True
        weights = self.run.config.validation.weights
        record: dict[str, float] = {}
        if weights != "ema":
            record |= _prefixed("val_", trainer.evaluate())
        if weights != "model":
            with trainer.ema_weights():
                record |= _prefixed("ema_val_" if weights == "both" else "val_", trainer.evaluate())
        trainer.log(record)
        self.run.progress.validated_step, self._put_off = trainer.step, False

    def state_dict(self) -> dict[str, Any]:
        return {"put_off": True} if self._put_off else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._put_off = state["put_off"]


def _prefixed(prefix: str, means: Mapping[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in means.items()}
