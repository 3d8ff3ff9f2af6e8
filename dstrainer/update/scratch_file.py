"""A rank's state on disk: one unnamed file that is read and written past the page cache.

Having no name, it cannot collide with another run's, and the system reclaims it however the process ends.
"""

import errno
import fcntl
import logging
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from dstrainer.errors import TrainingError, UserError
from dstrainer.tensors.raw_bytes import as_bytes
from dstrainer.tensors.values import Values
from dstrainer.utils.sizes import in_gib

logger = logging.getLogger(__name__)

# Direct I/O moves whole pages. Ranges that meet at a multiple of this many elements of a parameter share none.
PAGE = 4096


class Extent(NamedTuple):
    """The whole pages of the file that hold a range of an array, and where the range lies within them."""

    position: int
    size: int
    first_byte: int
    end_byte: int


class ScratchFile:
    """Arrays are placed first, and `reserve` then takes their space."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.size = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, prefix="dstrainer-state-", buffering=0)  # noqa: SIM115
            self.is_direct = _bypass_page_cache(self._file.fileno())
        except OSError as error:
            raise UserError(
                f"Cannot keep state in {folder}: {error.strerror}. Give --offload_dir a writable folder."
            ) from None
        if _is_in_memory(folder):
            logger.warning("%s is in memory, so state there saves none. Give --offload_dir a drive.", folder)
        self.reader = ThreadPoolExecutor(1, "dstrainer-read")
        self.writer = ThreadPoolExecutor(1, "dstrainer-write")
        self._idle_buffers: list[torch.Tensor] = []

    def zeros(self, dtype: torch.dtype, offset: int, length: int) -> "OnDisk":
        """An array for elements `offset` to `offset + length` of a parameter."""
        start = self.size + offset % PAGE * dtype.itemsize
        self.size = _round_up(start + length * dtype.itemsize)
        return OnDisk(self, start, dtype, length)

    def reserve(self) -> None:
        """Take the space now, so that a drive that fills up later cannot end the run."""
        try:
            if self.size:
                os.posix_fallocate(self._file.fileno(), 0, self.size)
        except OSError as error:
            # Gives back what was taken before the failure.
            self._file.close()
            raise UserError(
                f"Cannot reserve {in_gib(self.size)} for a rank's state in {self.folder}, which has "
                f"{in_gib(shutil.disk_usage(self.folder).free)} free: {error.strerror}. Free some space, give another "
                "--offload_dir, or keep more in memory with --host_state_budget."
            ) from None

    def read(self, position: int, pages: torch.Tensor) -> None:
        self._transfer(os.preadv, "Reading", position, pages)

    def write(self, position: int, pages: torch.Tensor) -> None:
        self._transfer(os.pwritev, "Writing", position, pages)

    @contextmanager
    def buffers(self, count: int, size: int) -> Iterator[list[torch.Tensor]]:
        """Lend buffers of at least `size` bytes. They are kept, since new pages would fault on every step."""
        # Smaller ones are dropped, so that no more are ever held than are in use at once.
        fitting = [buffer for buffer in self._idle_buffers if len(buffer) >= size]
        lent = fitting[:count]
        self._idle_buffers = fitting[count:]
        lent += [page_buffer(size) for _ in range(count - len(lent))]
        yield lent
        self._idle_buffers += lent

    def close(self) -> None:
        self.reader.shutdown()
        self.writer.shutdown()
        with suppress(OSError):
            self._file.close()

    def _transfer(self, call: Callable[..., int], doing: str, position: int, pages: torch.Tensor) -> None:
        content = as_bytes(pages)
        descriptor = self._file.fileno()
        try:
            done = 0
            while done < len(content):
                count = call(descriptor, [content[done:]], position + done)
                if not count:
                    raise OSError(errno.EIO, "the file ends early")
                done += count
            if not self.is_direct:
                # Only clean pages can be dropped from the cache.
                os.fdatasync(descriptor)
                os.posix_fadvise(descriptor, position, len(content), os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise TrainingError(
                f"{doing} the optimizer's state in {self.folder} failed: {error.strerror}. Checkpoints are whole. "
                "Check the drive or give another --offload_dir, and run the same command to resume."
            ) from None


@dataclass(eq=False)
class OnDisk(Values):
    file: ScratchFile
    # Of its first element, in bytes.
    position: int
    dtype: torch.dtype
    length: int

    def extent(self, start: int, stop: int) -> Extent:
        first = self.position + start * self.dtype.itemsize
        end = self.position + stop * self.dtype.itemsize
        position = first - first % PAGE
        return Extent(position, _round_up(end) - position, first - position, end - position)

    def view_in(self, pages: torch.Tensor, extent: Extent) -> torch.Tensor:
        return pages[extent.first_byte : extent.end_byte].view(self.dtype)

    def read(self, start: int, stop: int) -> torch.Tensor:
        extent = self.extent(start, stop)
        pages = page_buffer(extent.size)
        self.file.read(extent.position, pages)
        return self.view_in(pages, extent)

    def write(self, start: int, values: torch.Tensor) -> None:
        extent = self.extent(start, start + len(values))
        pages = page_buffer(extent.size)
        if values.numel() * self.dtype.itemsize < extent.size:
            self.file.read(extent.position, pages)
        self.view_in(pages, extent).copy_(values)
        self.file.write(extent.position, pages)


def page_buffer(size: int) -> torch.Tensor:
    """Bytes that begin at a page boundary."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # After a fork, a direct read could land in the child's copy of a page.
    pages.madvise(mmap.MADV_DONTFORK)
    # With them a transfer is a few requests to the drive, and not hundreds. A kernel may have none.
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def _round_up(size: int) -> int:
    return size + -size % PAGE


def _bypass_page_cache(descriptor: int) -> bool:
    """False on a file system that has no direct I/O."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def _is_in_memory(folder: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda each: len(each.mountpoint)).fstype in ("tmpfs", "ramfs")
