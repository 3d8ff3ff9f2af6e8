"""Read byte ranges of a checkpoint's file, wherever it is stored."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from dstrainer.checkpoint.location import Location
from dstrainer.errors import DamagedCheckpointError, unreadable


def damaged(path: Location, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged: {cause}. Restore it from a copy, or use another checkpoint.")


@dataclass
class StoredFile(ABC):
    """A file that is read by byte ranges. `path` names it in messages.

    A missing or truncated file raises DamagedCheckpointError, and any other fault UserError.
    """

    path: Location

    def size(self) -> int:
        try:
            return self._size()
        except OSError as error:
            raise unreadable(self.path, error) from None

    def read_into(self, buffer: memoryview, position: int) -> None:
        """Fill the whole buffer with the bytes from `position` on."""
        try:
            while len(buffer):
                count = self._read_some(buffer, position)
                if not count:
                    raise damaged(self.path, "it is cut short")
                buffer = buffer[count:]
                position += count
        except OSError as error:
            raise unreadable(self.path, error) from None

    def read(self, count: int, position: int = 0) -> bytes:
        content = bytearray(count)
        self.read_into(memoryview(content), position)
        return bytes(content)

    @abstractmethod
    def _size(self) -> int: ...

    @abstractmethod
    def _read_some(self, buffer: memoryview, position: int) -> int:
        """Read into the start of the buffer. Return the number of bytes, which is 0 at the end of the file."""


class LocalFile(StoredFile):
    """A file on this rank's disk. It is opened for each read, since a checkpoint can have thousands of files."""

    path: Path

    def _size(self) -> int:
        return self.path.stat().st_size

    def _read_some(self, buffer: memoryview, position: int) -> int:
        with self.path.open("rb", buffering=0) as file:
            return os.preadv(file.fileno(), [buffer], position)
