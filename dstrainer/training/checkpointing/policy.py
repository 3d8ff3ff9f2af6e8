"""When to save, and which checkpoint is the best."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.checkpoint.retention import Retention
from dstrainer.training.checkpointing.snapshot import resolved_options, take_snapshot
from dstrainer.training.state import Run
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

# Ranks that meet the same error come to it together.
_WAIT_AFTER_ERROR_SECONDS = 5.0


@dataclass
class CheckpointPolicy(Callback):
    run: Run
    _best_step: int | None = None
    _best_loss: float = math.inf
    # What the run chose to keep under options that it had earlier: see Retention.
    _kept_steps: list[int] = field(default_factory=list)
    _kept_periods: list[tuple[int, int]] = field(default_factory=list)
    _saved_at: float = field(default_factory=time.monotonic)

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        if self.run.config.checkpoint.keep_best and trainer.step and record.get("val_loss", math.inf) < self._best_loss:
            self._best_step, self._best_loss = trainer.step, record["val_loss"]

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        run, config = self.run, self.run.config.checkpoint
        run.saver.poll()
        by_step = any(period and trainer.step % period == 0 for period in (config.every, config.keep_every))
        by_time = config.every_minutes and time.monotonic() - self._saved_at >= 60 * config.every_minutes
        # Clocks and requests differ between ranks.
        wanted = run.world.all_gather(bool(by_step or by_time or run.save_requested or self._best_step == trainer.step))
        run.save_requested = False
        if any(wanted) or run.is_over:
            self.save()

    def save(self) -> None:
        """At most once a step."""
        if self._has_unsaved_steps:
            self._start_save(self._retention())

    def save_after_error(self) -> None:
        """Between two steps, and only if every rank has met an error. The caller goes on to raise its own."""
        run = self.run
        if not self._has_unsaved_steps or run.saver.has_failed:
            return
        try:
            if run.world.all_arrive_within(_WAIT_AFTER_ERROR_SECONDS):
                # These weights may be what went wrong, so no earlier checkpoint makes room for them.
                self._start_save(replace(self._retention(), keep=0))
                run.saver.finish()
        except Exception as error:
            logger.warning("Step %d could not be saved after the error: %s", run.progress.step, error)

    @property
    def _has_unsaved_steps(self) -> bool:
        return self.run.config.checkpoint.enabled and self.run.progress.step not in (0, self.run.saved_step)

    def _start_save(self, retention: Retention) -> None:
        run = self.run
        with run.saver.stalling():
            snapshot = take_snapshot(run)
        run.saver.start(snapshot, retention)
        run.saved_step, self._saved_at = run.progress.step, time.monotonic()

    def _retention(self) -> Retention:
        config = self.run.config.checkpoint
        best = [self._best_step] if self._best_step else []
        return Retention(config.keep, config.keep_every, [*self._kept_steps, *best], self._kept_periods)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self._best_step:
            state |= {"best_step": self._best_step, "best_loss": self._best_loss, "measured_on": self._measured_on()}
        if self._kept_steps or self._kept_periods:
            state |= {"kept_steps": self._kept_steps, "kept_periods": self._kept_periods}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept_steps = state.get("kept_steps", [])
        self._kept_periods = [(period, last) for period, last in state.get("kept_periods", [])]
        # The best of another folder is no bar to clear.
        if state.get("best_step") not in self.run.store.steps():
            return
        self._best_step, self._best_loss = state["best_step"], state["best_loss"]
        if state["measured_on"] != self._measured_on():
            self._retire_best()

    def keep_what_was_kept(self, earlier: Mapping[str, Any]) -> None:
        """Call on all ranks, with the options of the checkpoint that the run resumes. No change of them removes one."""
        now, step = resolved_options(self.run), self.run.progress.step
        if any(_differs(earlier.get(name), now.get(name)) for name in ("task", "seed", "precision")):
            self._retire_best()
        keep, period = earlier["checkpoint"]["keep"], earlier["checkpoint"]["keep_every"]
        config, steps = self.run.config.checkpoint, self.run.store.steps()
        before = self._retention()
        if period and (not config.keep_every or period % config.keep_every):
            self._kept_periods = [*self._kept_periods, (period, step)]
        if config.keep and not keep:
            self._kept_periods = [*self._kept_periods, (1, step)]
        elif 0 < config.keep < keep:
            self._kept_steps = sorted({*self._kept_steps, *steps[:keep]})
        after = self._retention()
        if spared := [str(each) for each in steps if after.is_milestone(each) and not before.is_milestone(each)]:
            logger.warning(
                "The checkpoints of step %s were kept under the earlier options, and stay until you remove them.",
                abridged(spared),
            )

    def _retire_best(self) -> None:
        """Losses by another yardstick cannot be compared with its own."""
        if self._best_step:
            logger.warning(
                "Validation may measure something else now. Step %d stays, as the best before.", self._best_step
            )
            self._kept_steps = sorted({*self._kept_steps, self._best_step})
        self._best_step, self._best_loss = None, math.inf

    def _measured_on(self) -> list[Any]:
        config, samples = self.run.config.validation, self.run.val_data.samples if self.run.val_data else []
        return [config.weights == "ema", config.max_samples, len(samples), str(getattr(samples, "fingerprint", ""))]


def _differs(earlier: Any, now: Any) -> bool:
    """An option that the checkpoint's release did not have has not changed."""
    if isinstance(earlier, Mapping) and isinstance(now, Mapping):
        return any(_differs(value, now.get(key)) for key, value in earlier.items())
    return bool(earlier != now)
