"""One global order of samples, and its division among ranks. Neither depends on stored random state."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dstrainer.utils.seeding import derive_seed


@dataclass(frozen=True)
class MicroBatch:
    """The plan of one micro-batch: which samples it holds."""

    # A place is a sample's number in the run's order, counted across epochs.
    places: Sequence[int]
    # Padding repeats real samples at zero weight, since all ranks must call forward.
    is_padding: bool = False
    # The data set's index for each place, where that does not follow from the place alone.
    indices: Sequence[int] | None = None


def shuffled_index(place: int, size: int, seed: int) -> int:
    """The data set's index of sample number `place` of the run: every epoch is a permutation of its own."""
    epoch, position = divmod(place, size)
    return int(permutation(size, seed, epoch)[position])


@lru_cache(maxsize=2)
def permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen, so a run that is resumed after a NumPy upgrade keeps its order.
    return np.random.RandomState(derive_seed(seed, "order", epoch) % 2**32).permutation(size)


def assign_micro_batches(
    places: range, micro_batch_size: int, rounds: int, rank: int, world_size: int
) -> list[MicroBatch]:
    """One rank's micro-batches. They are cut first and assigned in turn, so they are the same on any world size."""
    return assign_to_ranks(cut(places, micro_batch_size), rounds, rank, world_size)


def cut(places: Sequence[int], size: int) -> list[Sequence[int]]:
    """Cut the places into pieces of `size`. The last may be shorter."""
    return [places[start : start + size] for start in range(0, len(places), size)]


def assign_to_ranks(pieces: list[Sequence[int]], rounds: int, rank: int, world_size: int) -> list[MicroBatch]:
    """One rank's share of the pieces, round-robin, padded to `rounds` micro-batches."""
    micro_batches = [MicroBatch(piece) for piece in pieces[rank::world_size]]
    padding = MicroBatch(pieces[0], is_padding=True)
    while len(micro_batches) < rounds:
        micro_batches.append(padding)
    return micro_batches
