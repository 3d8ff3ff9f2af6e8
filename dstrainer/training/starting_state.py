"""Give a run the state that it starts from: a checkpoint's, or fresh weights."""

import logging
import time

from dstrainer.checkpoint.location import Location, parse_location
from dstrainer.checkpoint.store import CheckpointStore, readable
from dstrainer.errors import DamagedCheckpointError
from dstrainer.training.checkpointing.choose_resume import ResumePoint
from dstrainer.training.checkpointing.hooks import CheckpointHooks
from dstrainer.training.checkpointing.load_weights import WeightLoader
from dstrainer.training.checkpointing.restore import Restorer
from dstrainer.update.ema import Ema

logger = logging.getLogger(__name__)


def resume_from(point: ResumePoint, restorer: Restorer, hooks: CheckpointHooks) -> Location:
    """Load `point.source`, and return its path. Past damage, `point` moves on to another copy or an earlier step."""
    started = time.perf_counter()
    while True:
        source = point.source
        assert source is not None
        # Outside the `try`, so that no error of a hook's passes for damage.
        hooks.before_load(source.path)
        try:
            with readable(source):
                restorer.resume(source, frozen_as_built=point.takes_frozen_as_built)
            break
        except DamagedCheckpointError as error:
            point.fall_back(error)
    logger.info("Resumed from %s at step %d in %.2f s.", source.path, source.step, time.perf_counter() - started)
    if restorer.config.init_from:
        logger.info("--init_from is not read, since there is a checkpoint to resume.")
    return source.path


def start_afresh(
    weights: WeightLoader, init_from: str | None, store: CheckpointStore, ema: Ema | None, hooks: CheckpointHooks
) -> Location | None:
    """Start from the task's own weights, or from those of --init_from, whose path is returned."""
    weights.unround_masters()
    loaded = None
    if init_from:
        location = parse_location(init_from)
        source = store.open_named(location)
        hooks.before_load(source.path)
        weights.initialize(source, location)
        loaded = source.path
    if ema:
        ema.reset()
    return loaded
