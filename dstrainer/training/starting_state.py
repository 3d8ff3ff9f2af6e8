"""Give a run the state that it starts from: a checkpoint's, or fresh weights."""

import logging
import time

from dstrainer.checkpoint.location import parse_location
from dstrainer.checkpoint.store import CheckpointStore, readable
from dstrainer.errors import DamagedCheckpointError
from dstrainer.training.checkpointing.choose_resume import ResumePoint
from dstrainer.training.checkpointing.load_weights import WeightLoader
from dstrainer.training.checkpointing.restore import Restorer
from dstrainer.update.ema import Ema

logger = logging.getLogger(__name__)


def resume_from(point: ResumePoint, restorer: Restorer) -> None:
    """Load `point.source`. If that proves damaged, `point` moves on to another copy or an earlier checkpoint."""
    started = time.perf_counter()
    while True:
        source = point.source
        assert source is not None
        try:
            with readable(source):
                restorer.resume(source, frozen_as_built=point.takes_frozen_as_built)
            break
        except DamagedCheckpointError as error:
            point.fall_back(error)
    logger.info("Resumed from %s at step %d in %.2f s.", source.path, source.step, time.perf_counter() - started)
    if restorer.config.init_from:
        logger.info("--init_from is not read, since there is a checkpoint to resume.")


def start_afresh(weights: WeightLoader, init_from: str | None, store: CheckpointStore, ema: Ema | None) -> None:
    """Start from the task's own weights, or from those of --init_from."""
    weights.unround_masters()
    if init_from:
        location = parse_location(init_from)
        weights.initialize(store.open_named(location), location)
    if ema:
        ema.reset()
