"""Fill the latent cache. Each rank takes every nth sample and talks to no other rank, so any launcher will do."""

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
from dstrainer.models.video.cached_encoding import PendingInput
from dstrainer.tasks.video.clip_task import ClipTask
from dstrainer.utils.devices import to_device

logger = logging.getLogger(__name__)

_PROGRESS_LINES = 10


@dataclass
class _Variants:
    """A data set in which each sample stands `count` times, once for each of its augmented variants."""

    data: Any
    count: int

    def __len__(self) -> int:
        return len(self.data) * self.count

    def __getitem__(self, index: int) -> Any:
        sample, variant = divmod(index, self.count)
        if isinstance(self.data, ClipSet):
            return self.data.variant(sample, variant)
        return self.data[sample]


def fill_cache(task: ClipTask, workers: int) -> None:
    """Encode this rank's share of the training and validation samples."""
    placement = Placement.from_environment()
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.accelerator.set_device_index(placement.local_rank)
        task.device = torch.device(accelerator.type, placement.local_rank)
    training, validation = task.data_sets
    variants = task.clips.variants if task.clip_data.is_random else 1
    _encode_split(task, "training", _Variants(training, variants), placement, workers)
    if validation:
        _encode_split(task, "validation", _Variants(validation, 1), placement, workers)
    for text in task.clip_data.constant_prompts():
        task.clip_data.prompts.fixed(text, 1)


def _encode_split(task: ClipTask, name: str, samples: _Variants, placement: Placement, workers: int) -> None:
    micro_batches = [MicroBatch([index]) for index in range(placement.rank, len(samples), placement.size)]
    unreadable = list(getattr(samples.data, "left_out", ())) if placement.rank == 0 else []
    encoded = 0
    log_every = max(100, len(micro_batches) // _PROGRESS_LINES)
    with closing(load_batches(BatchMaker(task, samples, 0, training=False), micro_batches, workers)) as batches:
        # With None, tqdm draws the bar only on a terminal.
        disable = True if placement.local_rank > 0 else None
        bar = tqdm(batches, name, len(micro_batches), leave=False, disable=disable)
        for done, batch in enumerate(bar, 1):
            unreadable += batch.unreadable.values()
            if batch.count and any(isinstance(values[0], PendingInput) for values in batch.content.values()):
                task.clip_data.encoded(to_device(batch.content, task.device))
                encoded += 1
            if bar.disable and placement.local_rank == 0 and done % log_every == 0:
                logger.info("Rank %d: %d of %d %s samples.", placement.rank, done, len(micro_batches), name)
    for cause in unreadable:
        logger.warning("Left out: %s", cause)
    logger.info(
        "Rank %d encoded %d of its %d %s samples; %d cannot be read.",
        placement.rank,
        encoded,
        len(micro_batches),
        name,
        len(unreadable),
    )
