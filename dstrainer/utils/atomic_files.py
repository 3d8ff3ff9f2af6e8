"""File operations whose results survive a crash."""

import errno
import os
import uuid
from contextlib import suppress
from pathlib import Path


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


def replace_text(path: Path, text: str) -> None:
    """Leaves the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def replace_shared(path: Path, content: bytes) -> None:
    """For a file that several processes may write at once. A reader sees one of them whole, or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def claim(path: Path, text: str) -> None:
    """Create the file unless it exists. NFS settles that on the server, whatever a client has cached."""
    with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
        file.write(text)
