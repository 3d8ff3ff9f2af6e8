"""Turn micro-batch plans into batches, in this process or in workers."""

import random
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from dstrainer.api.task import Samples, Task
from dstrainer.data.bucket_order import BucketedOrder
from dstrainer.data.order import MicroBatch, shuffled_index
from dstrainer.errors import UnreadableSample, UserError
from dstrainer.utils.seeding import derive_seed, seed_host
from dstrainer.utils.signals import stop_signals_blocked

# How many other samples are tried in place of one that cannot be read.
_MAX_REPLACEMENTS = 8


@dataclass
class Batch:
    """A collated micro-batch."""

    plan: MicroBatch
    content: Any
    # The task's count of what the loss is summed over; 0 for padding.
    count: float
    # By index, the causes for the samples that had to be replaced or left out.
    unreadable: dict[int, str] = field(default_factory=dict)
    # For the log; None unless the task counts them.
    tokens: int | None = None


@dataclass
class BatchMaker(Dataset[Batch | UserError]):
    """A data set whose keys are `MicroBatch` plans and whose items are their batches."""

    task: Task
    samples: Samples
    seed: int
    training: bool

    @cached_property
    def order(self) -> BucketedOrder | None:
        """The order of samples that have buckets or a mixture; None for a plain shuffle."""
        buckets = getattr(self.samples, "buckets", None)
        mixture = getattr(self.samples, "mixture", ())
        if buckets is None and not mixture:
            return None
        if buckets is None:
            return BucketedOrder(np.zeros(len(self.samples), int), mixture, self.seed)
        _, labels = np.unique(buckets, return_inverse=True)
        return BucketedOrder(labels, mixture, self.seed)

    def __getitem__(self, plan: Any) -> Batch | UserError:
        try:
            return self._make_batch(plan)
        except UserError as error:
            # Returned, since DataLoader would wrap the message in a worker's traceback.
            return error

    def _make_batch(self, plan: MicroBatch) -> Batch:
        indices = plan.indices or [self._index(place) for place in plan.places]
        samples = []
        unreadable: dict[int, str] = {}
        for place, index in zip(plan.places, indices, strict=True):
            samples += self._first_readable(place, self._candidates(place, index), unreadable)
        # Every rank must make a forward pass.
        content = self.task.collate(samples or self._any_readable(unreadable))
        if plan.is_padding or not samples:
            return Batch(plan, content, 0.0, unreadable)
        return Batch(plan, content, float(self.task.count(content)), unreadable, self.task.tokens_in_batch(content))

    def _index(self, place: int) -> int:
        return shuffled_index(place, len(self.samples), self.seed) if self.training else place

    def _candidates(self, place: int, index: int) -> Iterator[int]:
        """Yield the sample's index, then its replacements'. Validation has none, since it counts each sample once."""
        yield index
        if not self.training:
            return
        pool: Any = range(len(self.samples))
        if self.order:
            pool = self.order.members[self.order.buckets[index]]
        rng = random.Random(derive_seed(self.seed, "replacement", place))
        for choice in rng.sample(range(len(pool)), min(len(pool), _MAX_REPLACEMENTS)):
            yield int(pool[choice])

    def _first_readable(self, place: int, indices: Iterable[int], unreadable: dict[int, str]) -> list[Any]:
        """A list of the first sample that can be read, or an empty one. Failures are recorded in `unreadable`."""
        seed_label = "sample" if self.training else "validation sample"
        for index in indices:
            seed_host(self.seed, seed_label, place)
            try:
                return [self.samples[index]]
            except UnreadableSample as error:
                unreadable[index] = str(error)
        return []

    def _any_readable(self, unreadable: dict[int, str]) -> list[Any]:
        """A list of one readable sample, looked for at up to 100 evenly spaced indices."""
        stride = 1 + len(self.samples) // 100
        found = self._first_readable(0, range(0, len(self.samples), stride), {})
        if not found:
            raise UserError(f"None of the samples that were tried can be read. One of them: {min(unreadable.values())}")
        return found


def load_batches(maker: BatchMaker, plans: Iterable[MicroBatch], workers: int = 0) -> Generator[Batch, None, None]:
    """Yield the batch of each plan. Close the generator to end the workers."""
    batches = _start_workers(maker, plans, workers) if workers else (maker[plan] for plan in plans)
    try:
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch
    finally:
        # Dropping DataLoader's iterator shuts its workers down.
        del batches


def _start_workers(maker: BatchMaker, plans: Iterable[MicroBatch], workers: int) -> Iterator[Batch | UserError]:
    # Forked workers would keep the old copy of every page that the optimizer writes.
    loader = DataLoader(
        maker,
        batch_size=None,
        sampler=plans,
        num_workers=workers,
        collate_fn=_unchanged,
        multiprocessing_context="spawn",
        generator=torch.Generator(),
    )
    with stop_signals_blocked():
        return iter(loader)


def _unchanged(batch: Any) -> Any:
    return batch
