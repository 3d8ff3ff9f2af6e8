"""Where a run stands in its training data, and which samples each step takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dstrainer.config.resolved import ResolvedConfig
from dstrainer.data.loader import BatchMaker
from dstrainer.data.order import MicroBatch, assign_micro_batches
from dstrainer.utils.batch_size import accumulation_steps


@dataclass(frozen=True)
class _GlobalBatch:
    # Its places in the run's order of samples, which runs on through the epochs.
    places: range
    # For data in buckets: the data set's index for each place, and the cursors after the batch.
    indices: list[int] | None = None
    cursors: list[int] = field(default_factory=list)


@dataclass
class DataPosition:
    """The position is the same on all ranks, and means the same on any world size."""

    data: BatchMaker
    config: ResolvedConfig
    samples_seen: int = 0
    # For data in buckets, the samples that this epoch has taken from each.
    cursors: list[int] = field(default_factory=list)
    # The indices of the samples that could not be read.
    unreadable: list[int] = field(default_factory=list)

    @property
    def epoch_length(self) -> int:
        return len(self.data.samples)

    @property
    def sample_limit(self) -> int | None:
        """The samples in all of the run's epochs; None if only --max_steps ends it."""
        if self.config.max_steps and not self.config.max_epochs:
            return None
        return (self.config.max_epochs or 1) * self.epoch_length

    @property
    def is_at_end(self) -> bool:
        return self.sample_limit is not None and self.samples_seen >= self.sample_limit

    def steps_left(self) -> int | None:
        """The global batches until the last epoch ends; None if there is no last epoch."""
        limit = self.sample_limit
        size = self.config.global_batch_size
        if limit is None:
            return None
        if self.data.order:
            return self.data.order.steps_until(limit, self.samples_seen, self.cursors, size)
        return math.ceil(max(0, limit - self.samples_seen) / size)

    def micro_batches(self, rank: int, world_size: int) -> Iterator[MicroBatch]:
        """One rank's micro-batches from here on, the same number for each step. This does not move the position."""
        size = self.config.micro_batch_size
        per_step = accumulation_steps(self.config.global_batch_size, size, world_size)
        start = self.samples_seen
        cursors = self.cursors
        while self.sample_limit is None or start < self.sample_limit:
            batch = self._global_batch(start, cursors)
            for plan in assign_micro_batches(batch.places, size, per_step, rank, world_size):
                if batch.indices:
                    plan = replace(plan, indices=[batch.indices[place - start] for place in plan.places])
                yield plan
            start = batch.places.stop
            cursors = batch.cursors

    def advance(self) -> int:
        """Move past one global batch, and return its number of samples."""
        batch = self._global_batch(self.samples_seen, self.cursors)
        self.samples_seen = batch.places.stop
        self.cursors = batch.cursors
        return len(batch.places)

    def _global_batch(self, start: int, cursors: Sequence[int]) -> _GlobalBatch:
        size = self.config.global_batch_size
        if self.data.order:
            indices, cursors_after = self.data.order.take(start, cursors, size)
            return _GlobalBatch(range(start, start + len(indices)), indices, cursors_after)
        stop = start + size
        if self.sample_limit is not None:
            # The last epoch's last batch may be short.
            stop = min(stop, self.sample_limit)
        return _GlobalBatch(range(start, stop))
