"""A flat array that is read and written in ranges, since it need not be a tensor in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch

# Elements in one read of a whole array: a whole number of a shard's checksummed chunks.
WINDOW = 1 << 20


class Values(ABC):
    """A fragment's masters, one tensor of its optimizer state, or its EMA weights."""

    dtype: torch.dtype
    length: int

    @abstractmethod
    def read(self, start: int, stop: int) -> torch.Tensor:
        """A range, which may be a copy or a live view. To change it, `write` it back."""

    @abstractmethod
    def write(self, start: int, values: torch.Tensor) -> None:
        """Set a range from a tensor on any device."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def ranges(self) -> Iterator[tuple[int, int]]:
        """Bounded ranges that cover it."""
        for start in range(0, self.length, WINDOW):
            yield start, min(self.length, start + WINDOW)

    def windows(self) -> Iterator[torch.Tensor]:
        """All of it, for a save."""
        for start, stop in self.ranges():
            yield self.read(start, stop)


@dataclass(eq=False)
class InMemory(Values):
    """A contiguous tensor on the host or on a device."""

    tensor: torch.Tensor

    def __post_init__(self) -> None:
        self.dtype = self.tensor.dtype
        self.length = self.tensor.numel()

    def read(self, start: int, stop: int) -> torch.Tensor:
        # Only CAME's state is not flat, and it is always read whole.
        return self.tensor if stop - start == self.length else self.tensor[start:stop]

    def write(self, start: int, values: torch.Tensor) -> None:
        target = self.read(start, start + values.numel())
        if target.data_ptr() != values.data_ptr() or target.device != values.device:
            target.copy_(values)
