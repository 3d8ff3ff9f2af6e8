"""Profile a few steps."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)


@dataclass
class Profiler(Callback):
    """Write torch.profiler's trace and a table of the costliest operations to `profile/` in the run's folder.

    Args:
        skip: Steps to leave out after the run has started or resumed.
        steps: Steps to record.
        memory: Also record allocations.
        all_ranks: Profile every rank, and not only rank 0.
    """

    skip: int = 2
    steps: int = 3
    memory: bool = False
    all_ranks: bool = False

    def __post_init__(self) -> None:
        if self.skip < 0 or self.steps < 1:
            raise UserError(f"{self}: skip must be at least 0, and steps at least 1.")
        self._profile: Any = None

    def on_start(self, trainer: TrainerView) -> None:
        self._start_after = trainer.step + self.skip
        self._start_or_stop(trainer)

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        self._start_or_stop(trainer)

    def on_end(self, trainer: TrainerView) -> None:
        self._write(trainer)

    def _start_or_stop(self, trainer: TrainerView) -> None:
        from torch.profiler import profile

        if trainer.step == self._start_after and (self.all_ranks or trainer.rank == 0):
            self._profile = profile(profile_memory=self.memory)
            self._profile.start()
        elif trainer.step == self._start_after + self.steps:
            self._write(trainer)

    def _write(self, trainer: TrainerView) -> None:
        profile = self._profile
        self._profile = None
        if profile is None:
            return
        profile.stop()
        stem = trainer.output_dir / "profile" / f"steps-{self._start_after + 1}-{trainer.step}-rank-{trainer.rank}"
        stem.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(f"{stem}.json")
        stem.with_suffix(".txt").write_text(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=40))
        logger.info("Wrote the profile %s.json.", stem)
