"""File operations whose results survive a crash."""

import errno
import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Leaves room for the rest of a temporary name within a file system's 255 bytes.
_LONGEST_PREFIX = 48


def flush(path: Path) -> None:
    """Push a file's bytes, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Not every file system can flush a folder.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` when the block ends.

    A reader sees a whole file, old or new, and several processes may write at once. With `durable` the content
    reaches the disk before the rename.
    """
    # A name of its own even under a lock, since some network file systems do not share locks between nodes.
    partial = path.with_name(f"{_temporary_prefix(path)}{uuid.uuid4().hex}.partial")
    try:
        yield partial
        if durable:
            flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path, *, locked: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that becomes `path` when the block ends. See `atomic_path`.

    `locked` says that the caller holds a lock on `path`: what killed writers left is then removed, and the content
    reaches the disk before the rename.
    """
    if locked:
        for leftover in path.parent.glob(f"{glob.escape(_temporary_prefix(path))}*partial"):
            leftover.unlink(missing_ok=True)
    with atomic_path(path, durable=locked) as partial, partial.open("wb") as file:
        yield file


def write_atomically(path: Path, content: bytes, *, locked: bool = False) -> None:
    """Replace a file's content through `atomic_write`, and make its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, locked=locked) as file:
        file.write(content)


def claim(path: Path, text: str) -> None:
    """Create the file unless it exists. NFS settles that on the server, whatever a client has cached."""
    with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
        file.write(text)


def _temporary_prefix(path: Path) -> str:
    return f".{path.name[:_LONGEST_PREFIX]}."
