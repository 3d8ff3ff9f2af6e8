"""What the user has asked of one source, and how to tell them about it."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from dstrainer.errors import UserError

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Request:
    # The flag that messages name.
    option: str
    # The path, glob or hub name as it was given.
    name: str
    split: str | None
    subset: str | None
    for_validation: bool

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.option}: {self.name} {problem}")

    def warn(self, message: str) -> None:
        logger.warning("%s: %s", self.option, message)

    def keep(self, kept: list[Path], files: Collection[Path], root: Path, why_not: str) -> list[Path]:
        """Return `kept`, after naming the other `files` with the reason."""
        if others := sorted(set(files) - set(kept)):
            self.warn(f"passed over {len(others)} file(s) in {self.name} {why_not}: {listed_files(others, root)}")
        return kept


def listed(names: Iterable[str], limit: int = 20) -> str:
    shown = list(names)
    if len(shown) > limit:
        shown[limit:] = ["..."]
    return ", ".join(shown)


def listed_files(files: Iterable[Path], root: Path) -> str:
    return listed((str(file.relative_to(root)) for file in files), _NAMES_SHOWN)
