"""The signals that ask a run to save and leave. This is the only place that sets their handlers."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any, ClassVar

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class StopSignals:
    """While entered, notes a stop signal instead of dying of it. A second Ctrl-C interrupts at once.

    A nested instance shares the outermost one's `received`, and leaves the handlers to it.
    """

    # Set by a process that ends with its run: a signal that another rank got first must not fail a saved run.
    ignore_afterwards: ClassVar[bool] = False
    _outermost: ClassVar["StopSignals | None"] = None

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.received: list[signal.Signals] = []
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopSignals":
        if StopSignals._outermost:
            self.received = StopSignals._outermost.received
        elif threading.current_thread() is threading.main_thread():
            StopSignals._outermost = self
            for number in STOP_SIGNALS:
                # Under nohup the run is meant to outlive its terminal.
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            # A handler that was not set from Python reads as None.
            previous = signal.SIG_DFL if handler is None else handler
            signal.signal(number, signal.SIG_IGN if self.ignore_afterwards else previous)
        if StopSignals._outermost is self:
            StopSignals._outermost = None

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(signal.Signals(number))


def handle_signals_as_forked_worker() -> None:
    """Leave Ctrl-C to the parent, and die of TERM, which is how a pool ends its workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals in this thread.

    Processes started in the block inherit the mask, so a signal to the whole job leaves them to feed its last step.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        # Starting the tracker unblocks TERM and INT again.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
