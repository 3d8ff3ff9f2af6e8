"""End every rank when one has failed, died or been cut off. Under NCCL, its peers would wait and learn nothing."""

import json
import logging
import math
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, NoReturn

from dstrainer.distributed.launcher import await_count

FAILED = 1
HOW_TO_RESUME = "Run the same command, on the hosts that are left, to resume from the last checkpoint."

_POLL_SECONDS = 0.2
# How long a rank that is leaving waits for the others: when all are alive, and when one is known to be lost.
_PEERS_TIMEOUT_SECONDS = 10.0
_SURVIVORS_TIMEOUT_SECONDS = 1.0


def end_process(status: int, message: str | None = None) -> NoReturn:
    """Print the message and exit. Works from any thread, whatever the others are stuck in."""
    # Even printing may block, on a connection that has been cut.
    threading.Timer(_PEERS_TIMEOUT_SECONDS, os._exit, [status]).start()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if message:
        _print_and_log(message)
    os._exit(status)


def _print_and_log(message: str) -> None:
    with suppress(OSError, ValueError):
        print(message, file=sys.stderr, flush=True)
    run_log = logging.getLogger("dstrainer")
    if run_log.handlers:
        run_log.error("%s", message, extra={"file_only": True})


@contextmanager
def deadline(seconds: float, message: str) -> Iterator[None]:
    """End the process if the block takes longer. For calls that wait on the network and cannot be interrupted."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), end_process, [FAILED, message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Heartbeat:
    """Ends this rank's process when any rank reports an error or goes silent.

    Each rank runs a heartbeat thread. It increments a counter in the rendezvous store and watches the next rank's
    counter, so the traffic grows only with the number of ranks. If that counter stops for `timeout` seconds, or any
    rank posts an error, the thread exits its process.

    A rank that is busy still counts as alive, since the beat has a thread of its own. Silence is counted in this rank's
    own polls and not by the clock, so a job that is suspended as a whole goes on afterwards.
    """

    running: ClassVar[bool] = False

    def __init__(self, timeout: float, name: str = "job") -> None:
        import torch.distributed as dist

        self._rank = dist.get_rank()
        self._size = dist.get_world_size()
        self._timeout = timeout
        # A clone has a connection of its own, which no collective can block.
        shared: Any = dist.distributed_c10d._get_default_store()
        self._store: Any = dist.PrefixStore(f"dstrainer-watch-{name}", shared.clone())
        self._ending_lock = threading.RLock()
        # This rank's error message, until it is known whether this rank is the one to print it.
        self._unreported: str | None = None
        self._polls_unanswered = 0
        self._stop_beating = threading.Event()
        self._stopped = threading.Event()
        self._beat_thread = threading.Thread(target=self._beat, daemon=True)
        self._beat_thread.start()
        if self._size > 1:
            threading.Thread(target=self._watch_store, daemon=True).start()
        Heartbeat.running = True

    def close(self) -> None:
        """Stop once every rank has called this. The beat goes on until the slowest has."""
        with suppress(RuntimeError):
            self._store.add("done", 1)
            await_count(self._store, "done", self._size, math.inf)
        self.stop(orderly=True)

    def stop(self, *, orderly: bool = False) -> None:
        """Stop this rank's threads. With `orderly`, rank 0 first waits until the others have done with the store."""
        self._stop_beating.set()
        self._beat_thread.join()
        if orderly:
            self._leave_store(_PEERS_TIMEOUT_SECONDS)
        self._stopped.set()
        Heartbeat.running = False

    def end_job(self, status: int, message: str, *, peer_lost: bool = False) -> NoReturn:
        """End all ranks. The first rank to get here prints its message, and all exit with its status."""
        self._unreported = message
        with self._ending_lock:
            timeout = _SURVIVORS_TIMEOUT_SECONDS if peer_lost else _PEERS_TIMEOUT_SECONDS
            report = json.dumps([self._rank, status, timeout])
            with suppress(RuntimeError):
                report = self._store.compare_set("first", "", report).decode()
            self._exit_with(report)

    def _exit_with(self, report: str) -> NoReturn:
        """Leave once all ranks know, so that none is killed before it has printed or dies of a lost connection."""
        first_rank, status, timeout = json.loads(report)
        message = self._unreported
        self._unreported = None
        if first_rank == self._rank and message:
            _print_and_log(message)
        self._stopped.set()
        threading.Timer(timeout + 2 * _SURVIVORS_TIMEOUT_SECONDS, os._exit, [status]).start()
        with suppress(RuntimeError):
            self._store.add("told", 1)
            await_count(self._store, "told", self._size, timeout)
        self._leave_store(_SURVIVORS_TIMEOUT_SECONDS)
        end_process(status)

    def _leave_store(self, timeout: float) -> None:
        """Sign off from the store. Rank 0 may host it, so it stays until the others have signed off."""
        with suppress(RuntimeError):
            self._store.add("gone", 1)
            if self._rank == 0:
                await_count(self._store, "gone", self._size, timeout)

    def _beat(self) -> None:
        """The heartbeat thread."""
        neighbour = (self._rank + 1) % self._size
        last_beats = 0
        silent_polls = 0
        # A store that has gone is left to _watch_store, since the main thread may know the cause.
        with suppress(RuntimeError):
            self._store.set(f"host-{self._rank}", socket.gethostname())
            while not self._stop_beating.wait(_POLL_SECONDS):
                with self._ending_lock:
                    if self._store.check(["first"]):
                        self._exit_with(self._store.get("first").decode())
                    self._store.add(f"beat-{self._rank}", 1)
                    beats = self._store.add(f"beat-{neighbour}", 0)
                self._polls_unanswered = 0
                silent_polls = silent_polls + 1 if beats == last_beats else 0
                last_beats = beats
                if self._has_timed_out(silent_polls):
                    peer = f"rank {neighbour}"
                    # A rank that has never beaten may not have stored its host's name.
                    if beats:
                        peer += " on " + self._store.get(f"host-{neighbour}").decode()
                    self.end_job(FAILED, self._timeout_message(peer), peer_lost=True)

    def _watch_store(self) -> None:
        """End the process if the store stops answering. It takes a second thread: a call on a cut link hangs."""
        while not self._stopped.wait(_POLL_SECONDS):
            self._polls_unanswered += 1
            if self._has_timed_out(self._polls_unanswered):
                address = os.environ.get("MASTER_ADDR", "which holds the store")
                message = self._timeout_message(f"rank 0's host, {address},")
                end_process(FAILED, "\n".join(filter(None, [self._unreported, message])))

    def _has_timed_out(self, polls: int) -> bool:
        # Two healthy threads that poll at the same rate may miss each other once or twice.
        return polls > 2 and polls * _POLL_SECONDS >= self._timeout

    def _timeout_message(self, peer: str) -> str:
        return (
            f"error: {peer} has given rank {self._rank} no sign of life for {self._timeout:g} s (--peer_timeout): "
            f"it is dead, frozen or cut off. {HOW_TO_RESUME}"
        )


@contextmanager
def watching_peers(timeout: float, name: str) -> Iterator[None]:
    """Run a heartbeat during the block, unless the `dstrainer` command has started one already.

    `name` is the same on all ranks, and new each time. An exception passes through, and the ranks that do not share it
    end when they miss this one's beat.
    """
    import torch.distributed as dist

    if Heartbeat.running or dist.get_world_size() == 1:
        yield
        return
    heartbeat = Heartbeat(timeout, name)
    try:
        yield
    except BaseException:
        heartbeat.stop()
        raise
    heartbeat.close()
