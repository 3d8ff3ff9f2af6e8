"""The folder that holds a run's checkpoints: their names, and their coming and going."""

import logging
import re
import shutil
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


def step_of(name: str) -> int | None:
    return int(match[1]) if (match := _COMMITTED.fullmatch(name)) else None


@dataclass(frozen=True)
class CheckpointDir:
    """A checkpoint gets its name by a rename once it is whole, and loses it by a rename before it is deleted."""

    path: Path

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def partial(self, step: int) -> Path:
        return self.path / f".step-{step:08d}.partial"

    def steps(self) -> list[int]:
        """Newest first."""
        steps = (step_of(entry.name) for entry in self.path.glob("step-*"))
        return sorted((step for step in steps if step is not None), reverse=True)

    def commit(self, step: int) -> None:
        flush(self.partial(step))
        self.partial(step).rename(self.checkpoint(step))
        flush(self.path)
        flush(self.path.parent)

    def prune(self, retention: Retention) -> None:
        for step in retention.surplus(self.steps()):
            folder = self.checkpoint(step)
            if foreign := [entry.name for entry in folder.iterdir() if not _OWN_ENTRY.fullmatch(entry.name)]:
                logger.warning("%s is not removed, since it holds %s, which no save has written.", folder, foreign[0])
            else:
                shutil.rmtree(folder.rename(self.partial(step)))

    def remove_partial(self) -> None:
        for leftover in self.path.glob(".step-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)

    def set_aside(self, step: int, reason: str) -> Path:
        """Take a checkpoint out of the run's history without deleting it."""
        checkpoint = self.checkpoint(step)
        names = (self.path / f"{reason}-{number}-{checkpoint.name}" for number in count(1))
        return checkpoint.rename(next(name for name in names if not name.exists()))
