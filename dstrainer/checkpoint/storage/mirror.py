"""A run's checkpoints in a second place, a folder or a bucket, through fsspec.

A bucket cannot rename a folder, so in a mirror a checkpoint counts as whole once it has its index.
"""

import errno
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from dstrainer.checkpoint.directory import checkpoint_name, steps_among
from dstrainer.checkpoint.formats.native.index import INDEX_NAME, read_index
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.location import Location, join
from dstrainer.checkpoint.ranged_file import StoredFile
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.utils.atomic_files import atomic_path, flush

T = TypeVar("T")

# Seconds before each further try.
RETRY_AFTER = (1.0, 4.0)
_LISTING_TIMEOUT_SECONDS = 120.0
# botocore repeats a failed request, which may be one part of a large file. Our own tries start the file again.
_S3_OPTIONS = {"config_kwargs": {"connect_timeout": 15, "read_timeout": 60, "retries": {"mode": "standard"}}}


class Mirror:
    """A folder or bucket of checkpoints. Methods raise OSError when it cannot be reached."""

    def __init__(self, location: Location) -> None:
        from fsspec.core import url_to_fs

        self.location = location
        is_s3 = str(location).startswith("s3://")
        options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
        if is_s3:
            options |= _S3_OPTIONS
        try:
            self._fs, self._root = url_to_fs(str(location), **options)
        except (ImportError, ValueError) as error:
            remedy = "Install the `s3` extra: pip install s3fs" if is_s3 else "Give a folder or an s3:// URL."
            raise UserError(f"{location} cannot be opened: {str(error).rstrip('.')}. {remedy}") from None
        self._is_folder = "file" in self._fs.protocol
        if is_s3:
            self._fs.retries = 1

    def __str__(self) -> str:
        return str(self.location)

    def checkpoint(self, step: int) -> Location:
        return join(self.location, checkpoint_name(step))

    def steps(self, *, whole: bool = True) -> list[int]:
        """The mirrored steps, newest first. Without `whole`, also those that have no index."""
        outcome: Future[list[int]] = Future()

        def list_steps() -> None:
            try:
                outcome.set_result(_with_retries(partial(self._list_steps, whole)))
            except OSError as error:
                outcome.set_exception(error)

        # A call into a file server that has gone never returns.
        threading.Thread(target=list_steps, daemon=True).start()
        try:
            return outcome.result(_LISTING_TIMEOUT_SECONDS)
        except TimeoutError:
            raise OSError(errno.ETIMEDOUT, f"no answer in {_LISTING_TIMEOUT_SECONDS:g} s") from None

    def sizes(self, step: int) -> dict[str, int]:
        """The size of each file of that step, by its name within the checkpoint."""
        folder = self._key(step)
        found = _with_retries(lambda: self._fs.find(folder, detail=True))
        return {path.removeprefix(f"{folder}/"): details["size"] for path, details in found.items()}

    def file(self, step: int, name: str) -> StoredFile:
        return _MirroredFile(join(self.checkpoint(step), name), self._fs, self._key(step, name))

    def open(self, step: int) -> Checkpoint:
        index = read_index(self.file(step, INDEX_NAME))
        files = {name: self.file(step, name) for name in index.files}
        return Checkpoint.of(self.checkpoint(step), index, files)

    def put(self, source: Location, step: int, name: str) -> None:
        """Upload a local file."""
        self._write(partial(self._fs.put_file, str(source)), step, name)

    def copy(self, from_step: int, step: int, name: str) -> None:
        """Copy a file from another step within the mirror. In a bucket no byte is uploaded for that."""
        self._write(partial(self._fs.cp_file, self._key(from_step, name)), step, name)

    def withdraw(self, step: int) -> None:
        """Take a checkpoint out of the run's history by renaming its index. Its other files stay."""
        index = self._key(step, INDEX_NAME)
        if _with_retries(partial(self._has_index, step)):
            _with_retries(lambda: self._fs.mv(index, f"{index}.withdrawn"))

    def remove(self, step: int) -> None:
        self.withdraw(step)
        _with_retries(lambda: self._fs.rm(self._key(step), recursive=True))

    def run_id(self) -> str | None:
        """The id of the run whose checkpoints the mirror holds, or None if it has no readable one."""
        for step in self.steps():
            with suppress(DamagedCheckpointError):
                return self.open(step).run_state.run_id or "none"
        return None

    def _has_index(self, step: int) -> bool:
        # fsspec's `exists` takes any fault for a no, and then a whole checkpoint would be pruned as unfinished.
        try:
            return bool(self._fs.info(self._key(step, INDEX_NAME)))
        except FileNotFoundError:
            return False

    def _list_steps(self, whole: bool) -> list[int]:
        try:
            entries = self._fs.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        steps = steps_among(PurePosixPath(entry).name for entry in entries)
        if whole:
            return [step for step in steps if self._has_index(step)]
        return steps

    def _key(self, step: int, name: str = "") -> str:
        """The file system's own name for a checkpoint, or for a file in it."""
        return str(PurePosixPath(self._root, checkpoint_name(step), name))

    def _write(self, write: Callable[[str], object], step: int, name: str) -> None:
        """Have `write` make a file that appears whole or not at all."""
        key = self._key(step, name)
        if self._is_folder:
            _with_retries(partial(_write_into_folder, write, Path(key)))
        else:
            # A bucket shows an object only once it is whole.
            _with_retries(partial(write, key))


@dataclass
class _MirroredFile(StoredFile):
    fs: Any
    key: str

    def _size(self) -> int:
        return int(_with_retries(lambda: self.fs.size(self.key)))

    def _read_some(self, buffer: memoryview, position: int) -> int:
        content = _with_retries(lambda: self.fs.cat_file(self.key, start=position, end=position + len(buffer)))
        buffer[: len(content)] = content
        return len(content)


def _write_into_folder(write: Callable[[str], object], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # Two ranks may write the same target, since two disks may both have a frozen file.
    with atomic_path(target, durable=True) as temporary:
        write(str(temporary))
    flush(target.parent)


def _with_retries(action: Callable[[], T]) -> T:
    """Call `action`, and again after each pause in RETRY_AFTER. Any library's failure is raised as an OSError."""
    pauses = list(RETRY_AFTER)
    while True:
        try:
            return action()
        except (FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            if not pauses:
                raise OSError(errno.EIO, " ".join(str(error).split())[:300]) from None
            time.sleep(pauses.pop(0))
