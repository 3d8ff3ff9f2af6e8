"""Write TensorBoard's event files. Its own writer has a thread, which dies with a traceback on a full disk."""

import logging
import os
import socket
import time
from itertools import count
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

logger = logging.getLogger(__name__)

_SERIAL_NUMBERS = count()


class EventFile:
    """A new event file in `folder`. A failed write ends it with a warning, since the run does not depend on it."""

    def __init__(self, folder: Path) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        owner = f"{socket.gethostname()}.{os.getpid()}.{next(_SERIAL_NUMBERS):06d}"
        self._path = folder / f"events.out.tfevents.{int(time.time()):010d}.{owner}"
        self._has_failed = False
        self._append(Event(file_version="brain.Event:2"))

    def hide_earlier_events(self, from_step: int) -> None:
        """Have TensorBoard drop what earlier files logged from that step on, as after a resume."""
        self._append(Event(step=from_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, values: list[Summary.Value]) -> None:
        self._append(Event(step=step, summary=Summary(value=values)))

    def _append(self, event: Event) -> None:
        if self._has_failed:
            return
        event.wall_time = time.time()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            self._has_failed = True
            logger.warning("TensorBoard's log in %s ends here: %s.", self._path.parent, error.strerror)
