"""The folder that holds a run's checkpoints: naming, committing and removing them."""

import logging
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from dstrainer.checkpoint.retention import Retention
from dstrainer.utils.atomic_files import flush

logger = logging.getLogger(__name__)

FOLDER_NAME = "checkpoints"
_COMMITTED = re.compile(r"step-(\d{8,})")
# What a save writes, and the hidden files of NFS and of file managers.
_OWN_ENTRY = re.compile(r"index\.json|assets|[a-z]+-\d{5,}\.safetensors|\..*")


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    """The step in a committed checkpoint's name, or None for any other name."""
    match = _COMMITTED.fullmatch(name)
    return int(match[1]) if match else None


def steps_among(names: Iterable[str]) -> list[int]:
    """The steps of the committed checkpoints among a folder's entries, newest first."""
    steps = [step_of(name) for name in names]
    return sorted((step for step in steps if step is not None), reverse=True)


@dataclass(frozen=True)
class CheckpointDir:
    """A local folder of checkpoints.

    A checkpoint gets its name by a rename once it is whole, and loses it by a rename before it is deleted.
    """

    path: Path

    def checkpoint(self, step: int) -> Path:
        return self.path / checkpoint_name(step)

    def partial(self, step: int) -> Path:
        """The hidden name that a checkpoint has while it is written or deleted."""
        return self.path / f".{checkpoint_name(step)}.partial"

    def steps(self) -> list[int]:
        """The committed steps, newest first."""
        return steps_among(entry.name for entry in self.path.glob("step-*"))

    def commit(self, step: int) -> None:
        """Give a fully written checkpoint its name, durably."""
        flush(self.partial(step))
        self.partial(step).rename(self.checkpoint(step))
        flush(self.path)
        flush(self.path.parent)

    def prune(self, retention: Retention) -> None:
        """Delete the checkpoints that `retention` does not keep, except those with a user's files in them."""
        for step in retention.surplus(self.steps()):
            folder = self.checkpoint(step)
            foreign = [entry.name for entry in folder.iterdir() if not _OWN_ENTRY.fullmatch(entry.name)]
            if foreign:
                logger.warning("%s is not removed, since it holds %s, which no save has written.", folder, foreign[0])
            else:
                doomed = folder.rename(self.partial(step))
                shutil.rmtree(doomed)

    def remove_partial(self) -> None:
        """Delete what interrupted saves and deletions have left."""
        for leftover in self.path.glob(".step-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)

    def set_aside(self, step: int, reason: str) -> Path:
        """Take a checkpoint out of the run's history without deleting it. Return its new path."""
        checkpoint = self.checkpoint(step)
        names = (self.path / f"{reason}-{number}-{checkpoint.name}" for number in count(1))
        unused = next(name for name in names if not name.exists())
        return checkpoint.rename(unused)
