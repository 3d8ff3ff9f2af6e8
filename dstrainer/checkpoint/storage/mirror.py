"""A run's checkpoints in a second place: a folder, or a bucket. There, a checkpoint is whole once it has its index."""

import errno
import re
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PosixPath
from typing import Any, TypeVar

from dstrainer.checkpoint.directory import CheckpointDir, step_of
from dstrainer.checkpoint.formats.native.index import INDEX_NAME, read_index
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.ranged_file import StoredFile
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.utils.atomic_files import flush

T = TypeVar("T")

# Seconds before each further try.
RETRY_AFTER = (1.0, 4.0)
_PATIENCE_FOR_LISTING = 120.0
# botocore repeats a failed request, which may be one part of a large file. Our own tries start the file again.
_S3_OPTIONS = {"config_kwargs": {"connect_timeout": 15, "read_timeout": 60, "retries": {"mode": "standard"}}}


def is_url(place: object) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+://", str(place)))


def as_place(text: str) -> Path:
    """A path or a URL that a user has given."""
    return _Url(text) if is_url(text) else Path(text).expanduser()


class _Url(PosixPath):
    """Keeps the two slashes that a path would make one."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", ":///" if self.parts[0] == "file:" else "://", 1)


def _retried(action: Callable[[], T]) -> T:
    """Every failure leaves as an OSError, whichever library's it was."""
    for pause in (*RETRY_AFTER, None):
        try:
            return action()
        except (FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            if pause is None:
                raise OSError(errno.EIO, " ".join(str(error).split())[:300]) from None
            time.sleep(pause)
    raise AssertionError


class Mirror:
    """Methods raise OSError when it cannot be reached."""

    def __init__(self, place: Path) -> None:
        from fsspec.core import url_to_fs

        self.checkpoint_dir, is_s3 = CheckpointDir(place), str(place).startswith("s3://")
        options = {"skip_instance_cache": True, "use_listings_cache": False} | (_S3_OPTIONS if is_s3 else {})
        try:
            self._files, self._root = url_to_fs(str(place), **options)
        except (ImportError, ValueError) as error:
            remedy = "Install the `s3` extra: pip install s3fs" if is_s3 else "Give a folder or an s3:// URL."
            raise UserError(f"{place} cannot be opened: {str(error).rstrip('.')}. {remedy}") from None
        self._is_folder = "file" in self._files.protocol
        if is_s3:
            self._files.retries = 1

    def __str__(self) -> str:
        return str(self.checkpoint_dir.path)

    def steps(self, *, whole: bool = True) -> list[int]:
        """Newest first."""
        outcome: Future[list[int]] = Future()

        def look() -> None:
            try:
                outcome.set_result(_retried(partial(self._list_steps, whole)))
            except OSError as error:
                outcome.set_exception(error)

        # A call into a file server that has gone never returns.
        threading.Thread(target=look, daemon=True).start()
        try:
            return outcome.result(_PATIENCE_FOR_LISTING)
        except TimeoutError:
            raise OSError(errno.ETIMEDOUT, f"no answer in {_PATIENCE_FOR_LISTING:g} s") from None

    def sizes(self, step: int) -> dict[str, int]:
        folder = self._path(step)
        found = _retried(lambda: self._files.find(folder, detail=True))
        return {path.removeprefix(f"{folder}/"): details["size"] for path, details in found.items()}

    def file(self, step: int, name: str) -> StoredFile:
        return _MirroredFile(self.checkpoint_dir.checkpoint(step) / name, self._files, self._path(step, name))

    def open(self, step: int) -> Checkpoint:
        index = read_index(self.file(step, INDEX_NAME))
        return Checkpoint.of(
            self.checkpoint_dir.checkpoint(step), index, {name: self.file(step, name) for name in index.files}
        )

    def put(self, source: Path, step: int, name: str) -> None:
        self._write(partial(self._files.put_file, str(source)), step, name)

    def copy(self, from_step: int, step: int, name: str) -> None:
        """Within the mirror, so that in a bucket no byte travels."""
        self._write(partial(self._files.cp_file, self._path(from_step, name)), step, name)

    def withdraw(self, step: int) -> None:
        """Take a checkpoint out of the run's history, and leave its bytes."""
        index = self._path(step, INDEX_NAME)
        if _retried(partial(self._has_index, step)):
            _retried(lambda: self._files.mv(index, f"{index}.withdrawn"))

    def remove(self, step: int) -> None:
        self.withdraw(step)
        _retried(lambda: self._files.rm(self._path(step), recursive=True))

    def run_id(self) -> str | None:
        """Of the run whose checkpoints it holds, if any."""
        for step in self.steps():
            with suppress(DamagedCheckpointError):
                return self.open(step).run_state.get("run_id", "none")
        return None

    def _has_index(self, step: int) -> bool:
        # fsspec's `exists` takes any fault for a no, and then a whole checkpoint would be pruned as unfinished.
        try:
            return bool(self._files.info(self._path(step, INDEX_NAME)))
        except FileNotFoundError:
            return False

    def _list_steps(self, whole: bool) -> list[int]:
        try:
            entries = self._files.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        steps = [step for entry in entries if (step := step_of(Path(entry).name)) is not None]
        return sorted(step for step in steps if not whole or self._has_index(step))[::-1]

    def _path(self, step: int, name: str = "") -> str:
        return str(CheckpointDir(Path(self._root)).checkpoint(step) / name)

    def _write(self, write: Callable[[str], object], step: int, name: str) -> None:
        def into_folder(target: Path) -> None:
            target.parent.mkdir(parents=True, exist_ok=True)
            # Two disks may both have a frozen file.
            write(str(unfinished := target.with_name(f".{uuid.uuid4().hex}.partial")))
            flush(unfinished)
            flush(unfinished.replace(target).parent)

        # A bucket shows an object only once it is whole.
        path = self._path(step, name)
        _retried(partial(into_folder, Path(path)) if self._is_folder else partial(write, path))


@dataclass
class _MirroredFile(StoredFile):
    files: Any
    key: str

    def _size(self) -> int:
        return int(_retried(lambda: self.files.size(self.key)))

    def _read_some(self, buffer: memoryview, position: int) -> int:
        content = _retried(lambda: self.files.cat_file(self.key, start=position, end=position + len(buffer)))
        buffer[: len(content)] = content
        return len(content)
