"""A run's output folder, which one job holds at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import Timeout

from dstrainer.checkpoint.directory import FOLDER_NAME, CheckpointDir
from dstrainer.checkpoint.storage.disk_groups import DiskGroups
from dstrainer.distributed.heartbeat import FAILED, end_process
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.utils.folder_lock import folder_locked


@dataclass(frozen=True)
class OutputDir:
    """The places in --output_dir, and its lock."""

    path: Path

    @property
    def checkpoint_dir(self) -> CheckpointDir:
        return CheckpointDir(self.path / FOLDER_NAME)

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def finals(self) -> dict[str, Path]:
        """The folders of the final models, by the weights that each holds."""
        return {"model": self.path / "final", "ema": self.path / "final-ema"}

    def results(self) -> list[Path]:
        """What an earlier run has left that a fresh one would replace."""
        results = [self.checkpoint_dir.checkpoint(step) for step in self.checkpoint_dir.steps()]
        results += [folder for folder in self.finals.values() if any(folder.glob("[!.]*"))]
        if self.metrics.exists() and self.metrics.stat().st_size:
            results.append(self.metrics)
        return results

    @contextmanager
    def held(self, world: HostGroup) -> Iterator[DiskGroups]:
        """Lock the folder on every disk that it lies on, and say which ranks share a disk. Enter it on all ranks."""
        with ExitStack() as stack:
            with world.sharing_errors():
                if world.is_main:
                    self._lock(self.path, stack)
            # The checkpoints' folder may be a link to another disk.
            place = self.checkpoint_dir.path if self.checkpoint_dir.path.is_symlink() else self.path
            disks = DiskGroups.find(place, world)
            with world.sharing_errors():
                if disks.is_leader and not world.is_main:
                    self._lock(place, stack)
            yield disks

    def _lock(self, place: Path, stack: ExitStack) -> None:
        taken = f"error: this job has lost its lock on {self.path}, probably to another job, and ends without saving."
        try:
            place.mkdir(parents=True, exist_ok=True)
            stack.enter_context(folder_locked(place, partial(end_process, FAILED, taken)))
        except Timeout:
            raise UserError(
                f"Another job is running in {self.path}. Wait for it to end, or choose another --output_dir. If you "
                f"are sure that none is, remove {place / '.lock'}."
            ) from None
        except OSError as error:
            raise UserError(f"--output_dir {self.path} cannot be written to: {error.strerror}.") from None


def take_trigger_file(path: Path) -> bool:
    """Whether the user has made a file such as STOP. It is removed, so that it acts once."""
    if not path.is_file():
        return False
    path.unlink(missing_ok=True)
    return True
