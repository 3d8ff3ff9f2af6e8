"""Turn one rank's reason to stop into the decision of all."""

import time
from pathlib import Path

from dstrainer.distributed.host_group import HostGroup
from dstrainer.distributed.launcher import departed_launcher
from dstrainer.training.output_dir import take_trigger_file
from dstrainer.utils.signals import StopSignals


class StopRequest:
    """Watches for a signal, a STOP file, the end of the launcher, --max_minutes and a callback's request."""

    def __init__(self, signals: StopSignals, folder: Path, max_minutes: float | None, world: HostGroup) -> None:
        self._signals = signals
        self._folder = folder
        self._max_minutes = max_minutes
        self._world = world
        self._requested: str | None = None
        # Why all ranks have agreed to stop; None until they have.
        self.reason: str | None = None

    def request(self, reason: str) -> None:
        """Ask for a stop, on any one rank. It takes effect at the next `agree`."""
        self._requested = reason

    def agree(self) -> None:
        """Call on all ranks. If any of them has a reason to stop, all get the lowest such rank's as `reason`."""
        if self.reason:
            return
        own_reason = self._own_reason()
        if self._world.any(bool(own_reason)):
            reasons = self._world.all_gather(own_reason)
            self.reason = next(reason for reason in reasons if reason)

    @property
    def is_from_outside(self) -> bool:
        """Whether a signal or the launcher's end is the reason, and not the user's own options or files."""
        return self.reason is not None and self.reason.startswith(("SIG", "the end of"))

    def _own_reason(self) -> str | None:
        rank = self._world.rank
        if self._world.is_main and take_trigger_file(self._folder / "STOP"):
            return "the STOP file"
        if self._signals.received:
            return f"{self._signals.received[0].name} to rank {rank}"
        launcher = departed_launcher()
        if launcher:
            return f"the end of rank {rank}'s launcher ({launcher})"
        if self._max_minutes and time.monotonic() - self._signals.started >= 60 * self._max_minutes:
            return "--max_minutes"
        return self._requested
