"""The order of samples that come in several shapes, or from several data sets."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dstrainer.data.order import permutation
from dstrainer.utils.seeding import derive_seed


@dataclass
class BucketedOrder:
    """An order in which each step takes its samples from one bucket, and so may be short.

    `buckets` holds each sample's bucket number. An epoch has a shuffled queue for each bucket, and the run's position
    is a cursor into each queue.

    `mixture` holds the length and the weight of each data set, as they lie end to end. An epoch is as long as all of
    them together, and gives each its share: a large one is gone through over several epochs, a small one repeated.
    """

    buckets: np.ndarray
    mixture: Sequence[tuple[int, float]]
    seed: int

    def __post_init__(self) -> None:
        # Both by epoch.
        self._queues: dict[int, list[np.ndarray]] = {}
        self._lengths: dict[int, np.ndarray] = {}

    def take(self, samples_seen: int, cursors: Sequence[int], size: int) -> tuple[list[int], list[int]]:
        """The indices of the step that begins after `samples_seen` samples, and the cursors after that step."""
        epoch, position = divmod(samples_seen, len(self.buckets))
        queues = self._epoch_queues(epoch)
        cursors = self._cursors_at(position, cursors)
        steps_left = [_steps_for(len(queue) - cursor, size) for queue, cursor in zip(queues, cursors, strict=True)]
        rng = random.Random(derive_seed(self.seed, "bucket", samples_seen))
        (bucket,) = rng.choices(range(len(queues)), weights=steps_left)
        start = cursors[bucket]
        count = min(size, len(self.buckets) - position)
        indices = queues[bucket][start : start + count].tolist()
        cursors[bucket] += len(indices)
        return indices, cursors

    def steps_until(self, limit: int, samples_seen: int, cursors: Sequence[int], size: int) -> int:
        """The number of steps until `limit` samples have been seen. `limit` is a whole number of epochs."""
        first_epoch, position = divmod(samples_seen, len(self.buckets))
        steps = 0
        for epoch in range(first_epoch, limit // len(self.buckets)):
            taken = self._cursors_at(position if epoch == first_epoch else 0, cursors)
            samples_left = self._queue_lengths(epoch) - taken
            steps += sum(_steps_for(samples, size) for samples in samples_left.tolist())
        return steps

    @cached_property
    def members(self) -> list[np.ndarray]:
        """Each bucket's indices."""
        return self._split_by_bucket(np.arange(len(self.buckets)))

    def _cursors_at(self, position: int, cursors: Sequence[int]) -> list[int]:
        """A copy of the cursors. They are zero at an epoch's start, and if they are for another number of buckets."""
        if position == 0 or len(cursors) != len(self.members):
            return [0] * len(self.members)
        return list(cursors)

    def _queue_lengths(self, epoch: int) -> np.ndarray:
        if not self.mixture:
            # Every epoch has the same samples.
            epoch = 0
        if epoch not in self._lengths:
            labels = self.buckets[self._epoch_indices(epoch)]
            self._lengths[epoch] = np.bincount(labels, minlength=len(self.members))
        return self._lengths[epoch]

    def _epoch_queues(self, epoch: int) -> list[np.ndarray]:
        if epoch not in self._queues:
            shuffled = self._epoch_indices(epoch)[permutation(len(self.buckets), self.seed, epoch)]
            # The neighbouring epochs stay, since the loader may be an epoch ahead of the trainer.
            self._queues = {other: queues for other, queues in self._queues.items() if abs(other - epoch) < 2}
            self._queues[epoch] = self._split_by_bucket(shuffled)
        return self._queues[epoch]

    def _split_by_bucket(self, indices: np.ndarray) -> list[np.ndarray]:
        labels = self.buckets[indices]
        ends = np.cumsum(np.bincount(labels, minlength=self.buckets.max() + 1))
        return np.split(indices[np.argsort(labels, kind="stable")], ends[:-1])

    def _epoch_indices(self, epoch: int) -> np.ndarray:
        """The samples of an epoch, before it is shuffled."""
        if not self.mixture:
            return np.arange(len(self.buckets))
        starts = self._counts_before(epoch)
        stops = self._counts_before(epoch + 1)
        parts = []
        offset = 0
        for number, (length, _) in enumerate(self.mixture):
            # A data set is an endless series of passes, each shuffled. The epoch takes the next stretch of it.
            start = starts[number]
            stop = stops[number]
            for lap in range(start // length, _ceil_div(stop, length)):
                order = permutation(length, derive_seed(self.seed, "data set", number), lap)
                lap_start = lap * length
                parts.append(offset + order[max(0, start - lap_start) : stop - lap_start])
            offset += length
        return np.concatenate(parts)

    def _counts_before(self, epoch: int) -> list[int]:
        """How many samples each data set has supplied before an epoch.

        Each takes its share of what the earlier ones have left, so that rounding never makes a count fall.
        """
        weights = [weight for _, weight in self.mixture]
        remaining = epoch * len(self.buckets)
        counts = []
        for number, weight in enumerate(weights):
            share = weight / sum(weights[number:])
            count = round(remaining * share)
            counts.append(count)
            remaining -= count
        return counts


def mixture_of(lengths: Sequence[int], weights: Sequence[float | None]) -> list[tuple[int, float]]:
    """Each data set's length and weight, as `BucketedOrder` takes them; empty if none has a weight."""
    if all(weight is None for weight in weights):
        return []
    return [(length, weight or 1.0) for length, weight in zip(lengths, weights, strict=True)]


def _steps_for(samples: int, batch_size: int) -> int:
    return _ceil_div(max(0, samples), batch_size)


def _ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
