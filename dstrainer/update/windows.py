"""Cut fragments into pieces of bounded length, and group those into the windows that are processed together."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

from dstrainer.tensors.fragment import Fragment
from dstrainer.update.scratch_file import PAGE

T = TypeVar("T")

# Elements. Long enough for a drive's and the kernel's full speed, and short enough for the buffers not to count.
MAX_WINDOW = 1 << 22
# A small model still has so many windows, to overlap them. A device's need pinned buffers, so they are shorter.
HOST_WINDOWS = 16
DEVICE_WINDOWS = 128


def window_length(fragments: Sequence[Fragment]) -> int:
    are_on_host = all(fragment.weight.is_cpu for fragment in fragments)
    return window_length_for(sum(fragment.length for fragment in fragments), are_on_host=are_on_host)


def window_length_for(weights: int, *, are_on_host: bool) -> int:
    """A power of two, so that windows are whole pages and whole blocks of 8-bit state."""
    share = weights // (HOST_WINDOWS if are_on_host else DEVICE_WINDOWS)
    return min(MAX_WINDOW, 1 << (max(PAGE, share).bit_length() - 1))


def cut(offset: int, length: int, window: int) -> list[tuple[int, int]]:
    """Ranges within a fragment that starts at `offset`. They meet at multiples of `window` in the parameter."""
    inner = range(window - offset % window, length, window)
    return list(pairwise([0, *inner, length]))


def grouped(pieces: Iterable[T], length_of: Callable[[T], int], window: int) -> list[list[T]]:
    """The pieces in order, in groups of at most `window` elements."""
    groups: list[list[T]] = []
    room = 0
    for piece in pieces:
        length = length_of(piece)
        if length > room or not groups:
            groups.append([])
            room = window
        groups[-1].append(piece)
        room -= length
    return groups
