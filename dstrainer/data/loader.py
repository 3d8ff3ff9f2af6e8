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

_REPLACEMENTS = 8


@dataclass
class Batch:
    plan: MicroBatch
    content: Any
    count: float
    # By index, the causes for the samples that had to be replaced or left out.
    unreadable: dict[int, str] = field(default_factory=dict)
    # For the log; None unless the task counts them.
    tokens: int | None = None


@dataclass
class BatchMaker(Dataset[Batch | UserError]):
    task: Task
    samples: Samples
    seed: int
    training: bool

    @cached_property
    def order(self) -> BucketedOrder | None:
        buckets, mixture = getattr(self.samples, "buckets", None), getattr(self.samples, "mixture", ())
        if buckets is None and not mixture:
            return None
        labels = np.zeros(len(self.samples), int) if buckets is None else np.unique(buckets, return_inverse=True)[1]
        return BucketedOrder(labels, mixture, self.seed)

    def __getitem__(self, plan: Any) -> Batch | UserError:
        unreadable: dict[int, str] = {}
        try:
            samples = [
                sample
                for place, index in zip(plan.places, plan.indices or map(self._index, plan.places), strict=True)
                for sample in self._first_readable(place, self._candidates(place, index), unreadable)
            ]
            # Every rank must make a forward pass.
            content = self.task.collate(samples or self._any_readable(unreadable))
            if plan.is_padding or not samples:
                return Batch(plan, content, 0.0, unreadable)
            return Batch(plan, content, float(self.task.count(content)), unreadable, self.task.tokens_in_batch(content))
        except UserError as error:
            # DataLoader would wrap the message in a worker's traceback.
            return error

    def _index(self, place: int) -> int:
        return shuffled_index(place, len(self.samples), self.seed) if self.training else place

    def _candidates(self, place: int, index: int) -> Iterator[int]:
        """The sample, and then its replacements. Validation has none, since it counts each sample once."""
        yield index
        if self.training:
            alike: Any = self.order.members[self.order.buckets[index]] if self.order else range(len(self.samples))
            chooser = random.Random(derive_seed(self.seed, "replacement", place))
            yield from (int(alike[n]) for n in chooser.sample(range(len(alike)), min(len(alike), _REPLACEMENTS)))

    def _first_readable(self, place: int, indices: Iterable[int], unreadable: dict[int, str]) -> list[Any]:
        for index in indices:
            seed_host(self.seed, "sample" if self.training else "validation sample", place)
            try:
                return [self.samples[index]]
            except UnreadableSample as error:
                unreadable[index] = str(error)
        return []

    def _any_readable(self, unreadable: dict[int, str]) -> list[Any]:
        spread_out = range(0, len(self.samples), 1 + len(self.samples) // 100)
        if not (found := self._first_readable(0, spread_out, {})):
            raise UserError(f"None of the samples that were tried can be read. One of them: {min(unreadable.values())}")
        return found


def load_batches(maker: BatchMaker, plans: Iterable[MicroBatch], workers: int = 0) -> Generator[Batch, None, None]:
    """Close the generator to end the workers."""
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
