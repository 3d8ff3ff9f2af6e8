"""Turn one rank's reason to leave into the decision of all."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.distributed.launcher import departed_launcher
from dstrainer.training.state import Run
from dstrainer.utils.signals import StopSignals


@dataclass
class Preemption(Callback):
    run: Run
    signals: StopSignals

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        if self._take_file("SAVE"):
            trainer.request_save()
        self.agree()

    def agree(self) -> None:
        """Call on all ranks."""
        if self.run.preempted_by is None:
            self.run.preempted_by = next(filter(None, self.run.world.all_gather(self._own_reason())), None)

    def _own_reason(self) -> str | None:
        minutes = self.run.config.max_minutes
        if self._take_file("STOP"):
            return "the STOP file"
        if self.signals.received:
            return f"{self.signals.received[0].name} to rank {self.run.world.rank}"
        if launcher := departed_launcher():
            return f"the end of rank {self.run.world.rank}'s launcher ({launcher})"
        if minutes and time.monotonic() - self.signals.started >= 60 * minutes:
            return "--max_minutes"
        return self.run.stop_reason

    def _take_file(self, name: str) -> bool:
        """Each file acts once."""
        path = self.run.folder.path / name
        if not (self.run.world.is_main and path.is_file()):
            return False
        path.unlink(missing_ok=True)
        return True
