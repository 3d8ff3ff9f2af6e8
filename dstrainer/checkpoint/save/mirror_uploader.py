"""Copy committed checkpoints to the mirror, in the background. Nothing that happens there stops the run."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dstrainer.checkpoint.formats.native.index import INDEX_NAME
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.location import join
from dstrainer.checkpoint.retention import Retention
from dstrainer.checkpoint.storage.disk_groups import DiskGroups
from dstrainer.checkpoint.storage.mirror import Mirror
from dstrainer.config import CheckpointConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import TrainingError, UserError

logger = logging.getLogger(__name__)


class MirrorUploader:
    """Uploads one checkpoint at a time in a thread. All ranks make the same calls."""

    def __init__(self, mirror: Mirror, config: CheckpointConfig, disks: DiskGroups, world: HostGroup) -> None:
        self._mirror = mirror
        self._config = config
        self._disks = disks
        self._world = world
        # The thread's own group, since a group is not thread-safe.
        self._background = HostGroup()
        self._thread: threading.Thread | None = None
        # The first is under way while there is a thread.
        self._queue: list[Checkpoint] = []
        self._retention = Retention()
        self._last_uploaded: Checkpoint | None = None

    @property
    def needed_steps(self) -> list[int]:
        """The steps that must stay on the disks until they have been uploaded."""
        return [checkpoint.step for checkpoint in self._queue]

    def offer(self, checkpoint: Checkpoint, retention: Retention) -> None:
        """Queue a checkpoint. It replaces those that still wait, unless they are milestones."""
        self._retention = retention
        first_waiting = 1 if self._thread else 0
        milestones = [waiting for waiting in self._queue[first_waiting:] if retention.is_milestone(waiting.step)]
        self._queue[first_waiting:] = [*milestones, checkpoint]
        self.poll()

    def poll(self) -> None:
        """Start the next upload once the last has ended on all ranks."""
        if self._thread and not any(self._world.all_gather(self._thread.is_alive())):
            self._thread = None
            del self._queue[0]
        if self._queue and not self._thread:
            self._thread = threading.Thread(target=self._upload, args=(self._queue[0],), daemon=True)
            self._thread.start()

    def drain(self) -> None:
        """Wait for the queue to empty, for at most --checkpoint.mirror_wait_minutes."""
        deadline = time.monotonic() + 60 * self._config.mirror_wait_minutes
        while self._thread and not any(self._world.all_gather(time.monotonic() > deadline)):
            self._thread.join(0.2)
            self.poll()
        if self._queue:
            logger.warning(
                "Step %d has not reached %s within --checkpoint.mirror_wait_minutes. The same command copies it again.",
                self._queue[-1].step,
                self._mirror,
            )

    def close(self) -> None:
        if not self._thread:
            self._background.close()

    def _upload(self, checkpoint: Checkpoint) -> None:
        """Withdraw any earlier copy of the step, send the files, and send the index last."""
        started = time.perf_counter()
        is_main = self._world.is_main
        try:
            with self._phase():
                if is_main:
                    self._check_owner(checkpoint)
                    self._mirror.withdraw(checkpoint.step)
            with self._phase():
                for name in self._disks.my_share(list(checkpoint.index.files)):
                    self._send(checkpoint, name)
            with self._phase():
                if is_main:
                    self._commit(checkpoint)
        except TrainingError as error:
            logger.warning("Step %d is not in the mirror %s: %s", checkpoint.step, self._mirror, error)
            return
        self._last_uploaded = checkpoint
        logger.info("Copied step %d to %s in %.2f s.", checkpoint.step, self._mirror, time.perf_counter() - started)
        if is_main:
            self._prune(checkpoint.step)

    @contextmanager
    def _phase(self) -> Iterator[None]:
        """A block without collectives. An error in it on any rank becomes a TrainingError on all."""
        with self._background.sharing_errors():
            try:
                yield
            except Exception as error:
                raise TrainingError(f"{error} (rank {self._world.rank})") from None

    def _check_owner(self, checkpoint: Checkpoint) -> None:
        """Refuse to write over another run's checkpoints. The mirror may have been out of reach at the start."""
        if self._mirror.run_id() not in (None, checkpoint.run_state.run_id):
            raise UserError("it holds another run's checkpoints. Give each run its own --checkpoint.mirror.")

    def _send(self, checkpoint: Checkpoint, name: str) -> None:
        """Upload a file if this disk has it. One that the last upload also had is copied within the mirror."""
        if not checkpoint.has_local_file(name):
            return
        previous = self._last_uploaded
        if previous and previous.index.files.get(name) == checkpoint.index.files[name]:
            with suppress(OSError):
                self._mirror.copy(previous.step, checkpoint.step, name)
                return
        self._mirror.put(join(checkpoint.path, name), checkpoint.step, name)

    def _commit(self, checkpoint: Checkpoint) -> None:
        """Upload the index, which makes the checkpoint count, if all its files have arrived."""
        sizes = self._mirror.sizes(checkpoint.step)
        for name, record in checkpoint.index.files.items():
            if sizes.get(name) != record.size:
                raise UserError(f"{name} has not arrived. All hosts must reach the same mirror.")
        self._mirror.put(join(checkpoint.path, INDEX_NAME), checkpoint.step, INDEX_NAME)

    def _prune(self, newest: int) -> None:
        try:
            whole = [step for step in self._mirror.steps() if step <= newest]
            unfinished = {step for step in self._mirror.steps(whole=False) if step < newest} - set(whole)
            for step in (*self._retention.surplus(whole), *unfinished):
                self._mirror.remove(step)
        except OSError as error:
            logger.warning("An old checkpoint could not be removed from %s: %s", self._mirror, error)
