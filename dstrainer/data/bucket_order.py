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
    """Each step takes samples of one bucket, and may be short. The run's place is a cursor for each bucket.

    `mixture` holds the length and the weight of each data set, as they lie end to end. An epoch is as long as all of
    them together, and gives each its share: a large one is gone through over several epochs, a small one repeated.
    """

    buckets: np.ndarray
    mixture: Sequence[tuple[int, float]]
    seed: int

    def __post_init__(self) -> None:
        self._queues: dict[int, list[np.ndarray]] = {}
        self._lengths: dict[int, np.ndarray] = {}

    def take(self, samples_seen: int, cursors: Sequence[int], size: int) -> tuple[list[int], list[int]]:
        """The indices of the step that begins there, and the cursors after it."""
        epoch, position = divmod(samples_seen, len(self.buckets))
        queues, cursors = self._queues_of(epoch), self._settled(position, cursors)
        steps_left = [-(-max(0, len(queue) - cursor) // size) for queue, cursor in zip(queues, cursors, strict=True)]
        (bucket,) = random.Random(derive_seed(self.seed, "bucket", samples_seen)).choices(
            range(len(queues)), steps_left
        )
        indices = queues[bucket][cursors[bucket] :][: min(size, len(self.buckets) - position)].tolist()
        cursors[bucket] += len(indices)
        return indices, cursors

    def steps_until(self, limit: int, samples_seen: int, cursors: Sequence[int], size: int) -> int:
        """`limit` is a whole number of epochs."""
        first, position = divmod(samples_seen, len(self.buckets))
        steps = 0
        for epoch in range(first, limit // len(self.buckets)):
            taken = self._settled(position if epoch == first else 0, cursors)
            steps += int((-(-(self._lengths_of(epoch) - taken).clip(0) // size)).sum())
        return steps

    @cached_property
    def members(self) -> list[np.ndarray]:
        """Each bucket's indices."""
        return self._by_bucket(np.arange(len(self.buckets)))

    def _settled(self, position: int, cursors: Sequence[int]) -> list[int]:
        return list(cursors) if position and len(cursors) == len(self.members) else [0] * len(self.members)

    def _lengths_of(self, epoch: int) -> np.ndarray:
        epoch = epoch if self.mixture else 0
        if epoch not in self._lengths:
            self._lengths[epoch] = np.bincount(self.buckets[self._drawn(epoch)], minlength=len(self.members))
        return self._lengths[epoch]

    def _queues_of(self, epoch: int) -> list[np.ndarray]:
        if epoch not in self._queues:
            drawn = self._drawn(epoch)[permutation(len(self.buckets), self.seed, epoch)]
            # The loader may be an epoch ahead of the trainer.
            self._queues = {e: queues for e, queues in self._queues.items() if abs(e - epoch) < 2}
            self._queues[epoch] = self._by_bucket(drawn)
        return self._queues[epoch]

    def _by_bucket(self, indices: np.ndarray) -> list[np.ndarray]:
        labels = self.buckets[indices]
        ends = np.cumsum(np.bincount(labels, minlength=self.buckets.max() + 1))
        return np.split(indices[np.argsort(labels, kind="stable")], ends[:-1])

    def _drawn(self, epoch: int) -> np.ndarray:
        if not self.mixture:
            return np.arange(len(self.buckets))
        before, after = self._drawn_before(epoch), self._drawn_before(epoch + 1)
        parts, offset = [], 0
        for number, ((length, _), start, stop) in enumerate(zip(self.mixture, before, after, strict=True)):
            for lap in range(start // length, -(-stop // length)):
                order = permutation(length, derive_seed(self.seed, "data set", number), lap)
                parts.append(offset + order[max(0, start - lap * length) : stop - lap * length])
            offset += length
        return np.concatenate(parts)

    def _drawn_before(self, epoch: int) -> list[int]:
        """Each data set takes its share of what the earlier ones have left, so no count ever falls."""
        left, counts = epoch * len(self.buckets), []
        for number, (_, weight) in enumerate(self.mixture):
            counts.append(round(left * (weight / sum(each for _, each in self.mixture[number:]))))
            left -= counts[-1]
        return counts
