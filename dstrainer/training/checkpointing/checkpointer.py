"""When a run saves."""

import logging
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from dstrainer.checkpoint.save.async_saver import AsyncSaver
from dstrainer.config import CheckpointConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.training.checkpointing.hooks import CheckpointHooks
from dstrainer.training.checkpointing.retention_policy import RetentionPolicy
from dstrainer.training.checkpointing.snapshot import SnapshotTaker
from dstrainer.training.output_dir import take_trigger_file
from dstrainer.training.progress import Progress
from dstrainer.update.barrier import StateBarrier

logger = logging.getLogger(__name__)

# Ranks that meet the same error come to it together.
_AFTER_ERROR_TIMEOUT_SECONDS = 5.0


@dataclass
class Checkpointer:
    """Starts saves, at most one for each step. All ranks make the same calls, except for `request`."""

    config: CheckpointConfig
    folder: Path
    progress: Progress
    snapshots: SnapshotTaker
    saver: AsyncSaver
    barrier: StateBarrier
    policy: RetentionPolicy
    hooks: CheckpointHooks
    world: HostGroup
    # The step of the run's newest checkpoint.
    saved_step: int | None = None
    _saved_at: float = field(default_factory=time.monotonic)
    _is_requested: bool = False
    # The step of a save whose end the callbacks have yet to hear of.
    _unreported_step: int | None = None

    def request(self) -> None:
        """Ask for a save, on any one rank. It takes effect at the next `save_if_due`."""
        self._is_requested = True

    def save_if_due(self, *, is_last_step: bool) -> None:
        """Call at the end of each step. This also raises the error of an earlier save that has failed."""
        self.saver.poll()
        self._report_commit()
        if self.world.is_main and take_trigger_file(self.folder / "SAVE"):
            self.request()
        # Clocks and requests differ between ranks.
        is_due = self.world.any(self._is_requested or self._is_scheduled())
        self._is_requested = False
        if is_due or is_last_step:
            self.save()

    def save(self) -> None:
        if self._has_unsaved_steps:
            self._start(may_prune=True)

    def finish(self) -> None:
        """Wait until the save under way is committed, or raise its error."""
        self.saver.finish()
        self._report_commit()

    def save_after_error(self) -> None:
        """Save between two steps, if every rank has met an error. The caller goes on to raise its own."""
        has_work = self._has_unsaved_steps or self._unreported_step is not None
        if not has_work or self.saver.has_failed or self.barrier.update_has_failed:
            return
        try:
            # Before waiting for the update, which may end much later on one rank than on another. If it then fails on
            # one, that rank writes nothing, and so none commits.
            if not self.world.all_arrive_within(_AFTER_ERROR_TIMEOUT_SECONDS):
                return
            if self._has_unsaved_steps:
                # These weights may be what went wrong, so no earlier checkpoint makes room for them.
                self._start(may_prune=False)
            self.finish()
        except Exception as error:
            logger.warning("Step %d could not be saved after the error: %s", self.progress.step, error)

    @property
    def _has_unsaved_steps(self) -> bool:
        return self.config.enabled and self.progress.step not in (0, self.saved_step)

    def _is_scheduled(self) -> bool:
        step = self.progress.step
        for period in (self.config.every, self.config.keep_every):
            if period and step % period == 0:
                return True
        minutes = self.config.every_minutes
        if minutes and time.monotonic() - self._saved_at >= 60 * minutes:
            return True
        return step == self.policy.best_step

    def _start(self, *, may_prune: bool) -> None:
        # The callbacks hear of the previous checkpoint before this one can replace it.
        self.finish()
        self.hooks.before_save(self.progress.step)
        retention = self.policy.retention()
        # A hook that has failed may have been about to copy an earlier checkpoint.
        if self.hooks.has_failed or not may_prune:
            retention = replace(retention, keep=0)
        self.barrier.wait()
        with self.saver.stalling():
            snapshot = self.snapshots.take()
        self.saver.start(snapshot, retention)
        # The save reads the live state in the background.
        self.barrier.hold(self.saver.wait_until_streamed)
        self.saved_step = self.progress.step
        self._saved_at = time.monotonic()
        self._unreported_step = self.progress.step
        self._report_commit()

    def _report_commit(self) -> None:
        step = self._unreported_step
        if step is None or self.saver.is_saving or self.saver.has_failed:
            return
        self._unreported_step = None
        self.hooks.after_save(step)
