"""The values that weights had before they were rounded to the training precision.

An original value is used only where it rounds to the live one. So a weight that a task has changed since loading it,
or a file that has been replaced, can never bring back a wrong value.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.tensors.values import Values

logger = logging.getLogger(__name__)

# A loader that rounds a parameter as it reads it leaves the Original in this attribute.
ATTRIBUTE = "dstrainer_original"
# Elements; a whole number of a shard's checksummed chunks.
_WINDOW = 1 << 20


@dataclass(frozen=True)
class Original:
    """A tensor's values as they were stored, before rounding."""

    dtype: torch.dtype
    # Reads a flat range into host memory.
    read: Callable[[int, int], torch.Tensor]

    @classmethod
    def in_source(cls, source: Source, key: str) -> "Original":
        return cls(source.tensors[key].dtype, partial(source.read, key))


def loses_bits(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast from `wide` to the 16-bit type `narrow` rounds.

    bf16 and fp16 each lose some of the other's bits. A cast to fp32 does not count, since masters have no more.
    """
    are_plain = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (wide, narrow))
    return are_plain and narrow.itemsize == 2 and wide != narrow


def mark_rounded(parameters: Iterable[torch.Tensor]) -> None:
    """Tell a plan that these parameters without values would have an Original, and so be stored in fp32."""
    for parameter in parameters:
        setattr(parameter, ATTRIBUTE, None)


def unround(live: torch.Tensor, original: torch.Tensor, precision: torch.dtype) -> torch.Tensor:
    """In fp32: each original value that rounds to the live one, and the live value elsewhere."""
    original = original.float()
    return torch.where(original.to(precision) == live.to(precision), original, live.float())


def restore_masters(masters: Values, offset: int, original: Original, precision: torch.dtype) -> None:
    """Unround master weights in place. They are the range of a parameter that begins at `offset`."""
    for start, stop in masters.ranges():
        live = masters.read(start, stop).cpu()
        masters.write(start, unround(live, original.read(offset + start, offset + stop), precision))


@dataclass
class Unrounded:
    """A range of a live 16-bit tensor, as the fp32 tensor that a checkpoint stores for it."""

    live: torch.Tensor
    offset: int
    # The first that can be read is used.
    originals: Sequence[Original]
    dtype = torch.float32

    @property
    def shape(self) -> torch.Size:
        return self.live.shape

    @property
    def nbytes(self) -> int:
        return self.live.numel() * self.dtype.itemsize

    def windows(self) -> Iterator[torch.Tensor]:
        for start in range(0, self.live.numel(), _WINDOW):
            yield self._unrounded(self.live[start : start + _WINDOW].cpu(), self.offset + start)

    def _unrounded(self, live: torch.Tensor, start: int) -> torch.Tensor:
        for original in self.originals:
            try:
                return unround(live, original.read(start, start + len(live)), live.dtype)
            except UserError as error:
                cause = str(error)
        # A checkpoint with rounded frozen weights resumes the run exactly, and is better than none.
        _warn_once(cause)
        return live.float()


@cache
def _warn_once(cause: str) -> None:
    logger.warning("Frozen weights are saved rounded to the training precision, since their source is gone: %s", cause)
