"""Name and count the samples that cannot be read, and stop the run when they are too many."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from dstrainer.api.task import Samples
from dstrainer.errors import UserError
from dstrainer.training.data_position import DataPosition

logger = logging.getLogger(__name__)

_MOST_ON_THE_CONSOLE = 10

# By a sample's index, why it cannot be read.
Causes = Mapping[int, str]


def merge_causes(parts: Iterable[Causes]) -> dict[int, str]:
    """What several batches or ranks have met, in the order of the samples."""
    pairs = [pair for causes in parts for pair in causes.items()]
    return dict(sorted(pairs))


def report_left_out(samples: Samples, max_share: float) -> None:
    """Report the samples that the data set has found unusable at the start."""
    left_out = _left_out(samples)
    if not left_out:
        return
    for number, cause in enumerate(left_out):
        logger.warning("Left out: %s", cause, extra={"file_only": number >= _MOST_ON_THE_CONSOLE})
    logger.warning("%d sample(s) are left out, and %d remain. train.log names them all.", len(left_out), len(samples))
    _check_share(samples, 0, max_share, left_out[0])


def note_unreadable(position: DataPosition, causes: Causes) -> None:
    """Report and count the samples that all ranks have had to replace in one step."""
    known = set(position.unreadable)
    new = [index for index in causes if index not in known]
    for count, index in enumerate(new, start=len(known) + 1):
        logger.warning("Replaced by another sample: %s", causes[index])
        _check_share(position.data.samples, count, position.config.max_unreadable, causes[index])
    # Only now, or a run that has stopped for them would take them as accepted when it resumes.
    position.unreadable += new


def unusable_count(position: DataPosition) -> int:
    return len(position.unreadable) + len(_left_out(position.data.samples))


def _left_out(samples: Samples) -> Sequence[str]:
    return getattr(samples, "left_out", ())


def _check_share(samples: Samples, unreadable: int, max_share: float, example: str) -> None:
    left_out = len(_left_out(samples))
    count = unreadable + left_out
    total = len(samples) + left_out
    if count > math.ceil(max_share * total):
        raise UserError(
            f"{count} of {total} samples cannot be used, which is more than --max_unreadable {max_share:g} allows. "
            f"Mend or remove them, or raise that share. One of them: {example}"
        )
