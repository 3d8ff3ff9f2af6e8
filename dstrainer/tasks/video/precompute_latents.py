"""Fill the latent cache. Each rank takes every so-manyth sample and needs no other, so any launcher will do."""

import logging
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from dstrainer.data.loader import BatchMaker, load_batches
from dstrainer.data.order import MicroBatch
from dstrainer.data.video.dataset import ClipSet
from dstrainer.distributed.launcher import Placement
from dstrainer.tasks.video.cached_encoding import Pending
from dstrainer.tasks.video.latent_base import LatentTask
from dstrainer.utils.devices import to_device

logger = logging.getLogger(__name__)

_LINES_OF_PROGRESS = 10


@dataclass
class _Variants:
    data: Any
    count: int

    def __len__(self) -> int:
        return len(self.data) * self.count

    def __getitem__(self, index: int) -> Any:
        return (
            self.data.variant(*divmod(index, self.count))
            if isinstance(self.data, ClipSet)
            else self.data[index // self.count]
        )


def fill_cache(task: LatentTask, workers: int) -> None:
    placement = Placement.from_environment()
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.accelerator.set_device_index(placement.local_rank)
        task.device = torch.device(accelerator.type, placement.local_rank)
    training, held_out = task.data_sets
    _fill(task, "training", _Variants(training, task.clips.variants if task.is_random else 1), placement, workers)
    if held_out:
        _fill(task, "validation", _Variants(held_out, 1), placement, workers)
    task.encode_constants()


def _fill(task: LatentTask, name: str, samples: _Variants, placement: Placement, workers: int) -> None:
    plans = [MicroBatch([index]) for index in range(placement.rank, len(samples), placement.size)]
    unreadable, encoded = list(getattr(samples.data, "left_out", ()) if placement.rank == 0 else ()), 0
    with closing(load_batches(BatchMaker(task, samples, 0, training=False), plans, workers)) as batches:
        bar = tqdm(batches, name, len(plans), leave=False, disable=placement.local_rank > 0 or None)
        for done, batch in enumerate(bar, 1):
            unreadable += batch.unreadable.values()
            if batch.count and any(isinstance(values[0], Pending) for values in batch.content.values()):
                task.encoded(to_device(batch.content, task.device))
                encoded += 1
            if bar.disable and placement.local_rank == 0 and done % max(100, len(plans) // _LINES_OF_PROGRESS) == 0:
                logger.info("Rank %d: %d of %d %s samples.", placement.rank, done, len(plans), name)
    for cause in unreadable:
        logger.warning("Left out: %s", cause)
    logger.info(
        "Rank %d encoded %d of its %d %s samples; %d cannot be read.",
        placement.rank,
        encoded,
        len(plans),
        name,
        len(unreadable),
    )
