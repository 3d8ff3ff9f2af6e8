"""Name and count the samples that cannot be read, and stop the run when they are too many."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from dstrainer.api.task import Samples
from dstrainer.errors import UserError
from dstrainer.training.state import Run

logger = logging.getLogger(__name__)

_ON_THE_CONSOLE = 10


def report_left_out(samples: Samples, share: float) -> None:
    """Those that the data set found at the start."""
    left_out = _left_out(samples)
    for number, cause in enumerate(left_out):
        logger.warning("Left out: %s", cause, extra={"file_only": number >= _ON_THE_CONSOLE})
    if left_out:
        logger.warning(
            "%d sample(s) are left out, and %d remain. train.log names them all.", len(left_out), len(samples)
        )
        _check_share(samples, 0, share, left_out[0])


def count_unreadable(run: Run, found: Iterable[Mapping[int, str]]) -> dict[str, float]:
    """Call on all ranks, with what each of the step's batches has met."""
    progress, samples = run.progress, run.train_data.samples
    known = set(progress.unreadable)
    new = {index: cause for index, cause in _gathered(run, found).items() if index not in known}
    for met, cause in enumerate(new.values(), len(known) + 1):
        logger.warning("Replaced by another sample: %s", cause)
        _check_share(samples, met, run.config.max_unreadable, cause)
    # Only now, or a run that has stopped for them would take them as accepted when it resumes.
    progress.unreadable += new
    count = len(progress.unreadable) + len(_left_out(samples))
    return {"unreadable_samples": count} if count else {}


def report_unreadable_in_validation(run: Run, found: Iterable[Mapping[int, str]]) -> None:
    for cause in _gathered(run, found).values():
        logger.warning("Left out of validation: %s", cause)


def _gathered(run: Run, found: Iterable[Mapping[int, str]]) -> dict[int, str]:
    of_ranks = run.world.all_gather([pair for of_batch in found for pair in of_batch.items()])
    return dict(sorted(pair for of_rank in of_ranks for pair in of_rank))


def _left_out(samples: Samples) -> Sequence[str]:
    return getattr(samples, "left_out", ())


def _check_share(samples: Samples, met: int, share: float, example: str) -> None:
    count, total = met + len(_left_out(samples)), len(samples) + len(_left_out(samples))
    if count > math.ceil(share * total):
        raise UserError(
            f"{count} of {total} samples cannot be used, which is more than --max_unreadable {share:g} allows. Mend or "
            f"remove them, or raise that share. One of them: {example}"
        )
