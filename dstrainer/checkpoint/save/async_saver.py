"""Save in the background, from the live tensors, while the next forward and backward passes run."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from dstrainer.checkpoint.conversion.lazy import forget_assembled
from dstrainer.checkpoint.retention import Retention
from dstrainer.checkpoint.save.mirror_uploader import MirrorUploader
from dstrainer.checkpoint.save.writer import CheckpointWriter, Snapshot, StoredFrozen
from dstrainer.checkpoint.store import CheckpointStore
from dstrainer.config import CheckpointConfig
from dstrainer.distributed.host_group import HostGroup

logger = logging.getLogger(__name__)

_CLOSE_TIMEOUT_SECONDS = 60.0


class AsyncSaver:
    """Runs one save at a time in a thread, and hands it to the mirror's uploader. All ranks make the same calls."""

    def __init__(
        self, store: CheckpointStore, config: CheckpointConfig, world: HostGroup, assets: Mapping[str, bytes]
    ) -> None:
        self._checkpoint_dir = store.checkpoint_dir
        self._disks = store.disks
        self._config = config
        self._world = world
        self._assets = assets
        self.uploader = MirrorUploader(store.mirror, config, store.disks, world) if store.mirror else None
        self._retention = Retention()
        # The thread's own group, since a group is not thread-safe.
        self._background = HostGroup()
        self._thread: threading.Thread | None = None
        self._streamed = threading.Event()
        self._error: BaseException | None = None
        self._stalled = 0.0
        self._device = torch.accelerator.current_device_index() if torch.accelerator.is_available() else None
        self.stored_frozen: StoredFrozen | None = None
        self.has_failed = False

    @property
    def is_saving(self) -> bool:
        """Whether a save has started that `poll` or `finish` has yet to see end. It is the same on all ranks."""
        return self._thread is not None

    def start(self, snapshot: Snapshot, retention: Retention) -> None:
        """Wait for the previous save, then start this one. Old checkpoints are pruned once it has been committed."""
        self.finish()
        with self.stalling():
            if self._device is not None:
                torch.accelerator.synchronize()
            self._streamed.clear()
            self._retention = retention
            if self.uploader:
                # A checkpoint that has yet to reach the mirror must not be pruned.
                retention = replace(retention, steps=[*retention.steps, *self.uploader.needed_steps])
            self._thread = threading.Thread(target=self._save, args=(snapshot, retention), daemon=True)
            self._thread.start()
        if not self._config.asynchronous:
            self.finish()

    def wait_until_streamed(self) -> None:
        """Wait until the save has read the live tensors. Call before writing to masters, moments or EMA weights."""
        if self._thread:
            with self.stalling():
                self._streamed.wait()
                # Ranks that wait for a slower one here cannot run into NCCL's timeout.
                self._world.barrier()

    def poll(self) -> None:
        """If the save has ended on all ranks, raise its error, if it had one."""
        if self._thread and not any(self._world.all_gather(self._thread.is_alive())):
            self.finish()
        if self.uploader:
            self.uploader.poll()

    def finish(self) -> None:
        """Wait for the save under way. Raise its error, or queue it for the mirror."""
        if self._thread:
            with self.stalling():
                self._thread.join()
            error = self._error
            self._thread = None
            self._error = None
            if error:
                self.has_failed = True
                raise error
            if self.uploader and self.stored_frozen:
                self.uploader.offer(self.stored_frozen.checkpoint, self._retention)

    def close(self) -> None:
        """Give a save under way some time to commit when the run fails. It never will if another rank has gone."""
        if self._thread:
            self._thread.join(_CLOSE_TIMEOUT_SECONDS)
        else:
            self._background.close()
        if self.uploader:
            self.uploader.close()

    @contextmanager
    def stalling(self) -> Iterator[None]:
        """Count the time in this block as time that training has waited for a save."""
        started = time.perf_counter()
        yield
        self._stalled += time.perf_counter() - started

    def take_stall_seconds(self) -> float:
        """The time that training has waited for saves since the last call."""
        stalled = self._stalled
        self._stalled = 0.0
        return stalled

    def _save(self, snapshot: Snapshot, retention: Retention) -> None:
        started = time.perf_counter()
        try:
            if self._device is not None:
                # A new thread starts on device 0, and would make a context there.
                torch.accelerator.set_device_index(self._device)
            writer = CheckpointWriter(self._checkpoint_dir, self._disks, self._background, snapshot, self._assets)
            self.stored_frozen = writer.write(self.stored_frozen, self._streamed.set)
            path = self._checkpoint_dir.checkpoint(snapshot.step)
            logger.info("Saved %s in %.2f s.", path, time.perf_counter() - started)
            if self._disks.is_leader:
                self._prune(retention)
        except BaseException as error:
            self._error = error
        finally:
            self._streamed.set()
            forget_assembled()

    def _prune(self, retention: Retention) -> None:
        try:
            self._checkpoint_dir.prune(retention)
        except OSError as error:
            logger.warning("An old checkpoint could not be removed: %s", error)
