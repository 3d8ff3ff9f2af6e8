"""A checkpoint's file, wherever it lies, read by ranges."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from dstrainer.errors import DamagedCheckpointError, unreadable


def damaged(path: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged: {cause}. Restore it from a copy, or use another checkpoint.")


@dataclass
class StoredFile(ABC):
    """`path` names it in messages. What is missing or cut raises DamagedCheckpointError, and other faults UserError."""

    path: Path

    def size(self) -> int:
        try:
            return self._size()
        except OSError as error:
            raise unreadable(self.path, error) from None

    def read_into(self, buffer: memoryview, position: int) -> None:
        try:
            while len(buffer):
                if not (count := self._read_some(buffer, position)):
                    raise damaged(self.path, "it is cut short")
                buffer, position = buffer[count:], position + count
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
        """How many bytes it has put at the start of the buffer; 0 at the end of the file."""


class LocalFile(StoredFile):
    """Holds no descriptor between reads, since a checkpoint can have thousands of files."""

    def _size(self) -> int:
        return self.path.stat().st_size

    def _read_some(self, buffer: memoryview, position: int) -> int:
        with self.path.open("rb", buffering=0) as file:
            return os.preadv(file.fileno(), [buffer], position)
