"""End a job with one message and one exit status, however many ranks it has."""

import errno
import re
import sys
import time
import traceback
from typing import NoReturn

from dstrainer.distributed.heartbeat import FAILED, HOW_TO_RESUME, Heartbeat
from dstrainer.distributed.launcher import Placement
from dstrainer.errors import TrainingError, UserError

MISTAKE = 2
PREEMPTED = 75
INTERRUPTED = 130

_FIRST_REPORT_TIMEOUT_SECONDS = 5.0
# gloo raises a plain RuntimeError, so only its words tell a lost peer from a bug.
_LOST_PEER = re.compile(r"gloo.*?\] ((?:Connection closed by peer|Read error|writev?) \[.*?\]:\d+)")


def _lost_connection(error: BaseException) -> str | None:
    """gloo's words for the connection that was lost, if that is what the error says."""
    found = _LOST_PEER.search(str(error)) if isinstance(error, RuntimeError) else None
    return found[1] if found else None


def _status_and_message(error: BaseException, rank: int) -> tuple[int, str]:
    if isinstance(error, UserError):
        return MISTAKE, f"error: {error}"
    if isinstance(error, TrainingError):
        return FAILED, f"error: {error}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return FAILED, f"error: rank {rank} cannot write: {error}. Make room, and run the same command to resume."
    if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE):
        return FAILED, f"error: a disk has failed rank {rank}: {error}. Check it, and run the same command to resume."
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "Interrupted. The checkpoints that were committed are whole."
    if cause := _lost_connection(error):
        return FAILED, f"error: rank {rank} has lost another rank, which was killed or died ({cause}). {HOW_TO_RESUME}"
    trace = "".join(traceback.format_exception(error)).rstrip()
    return FAILED, f"error on rank {rank}:\n{trace}"


def report_alone(error: BaseException) -> int:
    """Report an error from before the ranks have met, and return the exit status.

    Each rank finds the same mistake, so only the first of each node prints it.
    """
    placement = Placement.from_environment()
    status, message = _status_and_message(error, placement.rank)
    if placement.local_rank == 0:
        print(message, file=sys.stderr, flush=True)
    else:
        # A launcher kills the other ranks as soon as one fails, perhaps before the first has spoken.
        time.sleep(_FIRST_REPORT_TIMEOUT_SECONDS)
    return status


def report_to_all(error: BaseException, heartbeat: Heartbeat) -> NoReturn:
    """End every rank of the job because of this one's error."""
    status, message = _status_and_message(error, Placement.from_environment().rank)
    heartbeat.end_job(status, message, peer_lost=_lost_connection(error) is not None)
