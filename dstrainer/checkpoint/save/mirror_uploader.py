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
    """All ranks make the same calls. One checkpoint travels at a time, and a newer one overtakes one that waits."""

    def __init__(self, mirror: Mirror, config: CheckpointConfig, disks: DiskGroups, world: HostGroup) -> None:
        self._mirror, self._config, self._disks, self._world = mirror, config, disks, world
        self._background = HostGroup()
        self._thread: threading.Thread | None = None
        # The first is under way while there is a thread.
        self._queue: list[Checkpoint] = []
        self._retention = Retention()
        self._mirrored: Checkpoint | None = None

    @property
    def needed_steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self._queue]

    def offer(self, checkpoint: Checkpoint, retention: Retention) -> None:
        self._retention = retention
        started = int(self._thread is not None)
        kept = [each for each in self._queue[started:] if retention.is_milestone(each.step)]
        self._queue[started:] = [*kept, checkpoint]
        self.poll()

    def poll(self) -> None:
        if self._thread and not any(self._world.all_gather(self._thread.is_alive())):
            self._thread = None
            del self._queue[0]
        if self._queue and not self._thread:
            self._thread = threading.Thread(target=self._upload, args=(self._queue[0],), daemon=True)
            self._thread.start()

    def drain(self) -> None:
        deadline = time.monotonic() + 60 * self._config.mirror_wait_minutes
        while self._thread and not any(self._world.all_gather(time.monotonic() > deadline)):
            self._thread.join(0.2)
            self.poll()
        if self._queue:
            logger.warning(
                "Step %d has not reached %s within --checkpoint.mirror_wait_minutes. The same command copies it again.",
                *(self._queue[-1].step, self._mirror),
            )

    def close(self) -> None:
        if not self._thread:
            self._background.close()

    def _upload(self, checkpoint: Checkpoint) -> None:
        started, is_main = time.perf_counter(), self._world.is_main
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
        self._mirrored = checkpoint
        logger.info("Copied step %d to %s in %.2f s.", checkpoint.step, self._mirror, time.perf_counter() - started)
        if is_main:
            self._prune(checkpoint.step)

    @contextmanager
    def _phase(self) -> Iterator[None]:
        with self._background.sharing_errors():
            try:
                yield
            except Exception as error:
                raise TrainingError(f"{error} (rank {self._world.rank})") from None

    def _check_owner(self, checkpoint: Checkpoint) -> None:
        """A run that began while the mirror was out of reach must not write over another's checkpoints."""
        if self._mirror.run_id() not in (None, checkpoint.run_state.get("run_id")):
            raise UserError("it holds another run's checkpoints. Give each run its own --checkpoint.mirror.")

    def _send(self, checkpoint: Checkpoint, name: str) -> None:
        if not checkpoint.has_local_file(name):
            return
        if self._mirrored and self._mirrored.index.files.get(name) == checkpoint.index.files[name]:
            with suppress(OSError):
                return self._mirror.copy(self._mirrored.step, checkpoint.step, name)
        self._mirror.put(join(checkpoint.path, name), checkpoint.step, name)

    def _commit(self, checkpoint: Checkpoint) -> None:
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
