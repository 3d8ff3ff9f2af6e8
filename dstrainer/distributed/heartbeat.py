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
_PATIENCE_FOR_PEERS = 10.0
_PATIENCE_FOR_SURVIVORS = 1.0


def end_process(status: int, message: str | None = None) -> NoReturn:
    """From any thread, whatever the others are stuck in."""
    # Even printing may block, on a connection that has been cut.
    threading.Timer(_PATIENCE_FOR_PEERS, os._exit, [status]).start()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if message:
        _say(message)
    os._exit(status)


def _say(message: str) -> None:
    with suppress(OSError, ValueError):
        print(message, file=sys.stderr, flush=True)
    if (run_log := logging.getLogger("dstrainer")).handlers:
        run_log.error("%s", message, extra={"file_only": True})


@contextmanager
def deadline(seconds: float, message: str) -> Iterator[None]:
    """Ends the process if the block takes longer, for calls that wait on the network and cannot be interrupted."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), end_process, [FAILED, message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Heartbeat:
    """Each rank beats in the rendezvous store and listens to the next one, so the traffic grows with the ranks alone.

    The beat comes from a thread, so a rank that is busy is alive. Silence is counted in this rank's own polls and not
    by the clock, so a job that is suspended as a whole goes on afterwards.
    """

    running: ClassVar[bool] = False

    def __init__(self, timeout: float, name: str = "job") -> None:
        import torch.distributed as dist

        self._rank, self._size, self._timeout = dist.get_rank(), dist.get_world_size(), timeout
        # A clone has a connection of its own, which no collective can block.
        shared: Any = dist.distributed_c10d._get_default_store()
        self._store: Any = dist.PrefixStore(f"dstrainer-watch-{name}", shared.clone())
        self._ending = threading.RLock()
        self._unreported: str | None = None
        self._polls_unanswered = 0
        self._quiet, self._stopped = threading.Event(), threading.Event()
        self._talker = threading.Thread(target=self._talk, daemon=True)
        self._talker.start()
        if self._size > 1:
            threading.Thread(target=self._mind_the_store, daemon=True).start()
        Heartbeat.running = True

    def close(self) -> None:
        """On all ranks. The beat goes on until the slowest has come."""
        with suppress(RuntimeError):
            self._store.add("done", 1)
            await_count(self._store, "done", self._size, math.inf)
        self.stop(orderly=True)

    def stop(self, *, orderly: bool = False) -> None:
        self._quiet.set()
        self._talker.join()
        if orderly:
            self._part(_PATIENCE_FOR_PEERS)
        self._stopped.set()
        Heartbeat.running = False

    def end_job(self, status: int, message: str, *, peer_lost: bool = False) -> NoReturn:
        """The first rank to get here prints its message, and all end with its status."""
        self._unreported = message
        with self._ending:
            report = json.dumps([self._rank, status, _PATIENCE_FOR_SURVIVORS if peer_lost else _PATIENCE_FOR_PEERS])
            with suppress(RuntimeError):
                report = self._store.compare_set("first", "", report).decode()
            self._exit_with(report)

    def _exit_with(self, report: str) -> NoReturn:
        """Leave once all ranks know, so that none is killed before it has printed or dies of a lost connection."""
        first, status, patience = json.loads(report)
        message, self._unreported = self._unreported, None
        if first == self._rank and message:
            _say(message)
        self._stopped.set()
        threading.Timer(patience + 2 * _PATIENCE_FOR_SURVIVORS, os._exit, [status]).start()
        with suppress(RuntimeError):
            self._store.add("told", 1)
            await_count(self._store, "told", self._size, patience)
        self._part(_PATIENCE_FOR_SURVIVORS)
        end_process(status)

    def _part(self, patience: float) -> None:
        """Rank 0 may host the store, so it stays until the others have stopped asking."""
        with suppress(RuntimeError):
            self._store.add("gone", 1)
            if self._rank == 0:
                await_count(self._store, "gone", self._size, patience)

    def _talk(self) -> None:
        neighbour = (self._rank + 1) % self._size
        last_heard, silent_polls = 0, 0
        # A store that has gone is left to _mind_the_store, since the main thread may know the cause.
        with suppress(RuntimeError):
            self._store.set(f"host-{self._rank}", socket.gethostname())
            while not self._quiet.wait(_POLL_SECONDS):
                with self._ending:
                    if self._store.check(["first"]):
                        self._exit_with(self._store.get("first").decode())
                    self._store.add(f"beat-{self._rank}", 1)
                    heard = self._store.add(f"beat-{neighbour}", 0)
                self._polls_unanswered = 0
                last_heard, silent_polls = heard, silent_polls + 1 if heard == last_heard else 0
                if self._is_too_long(silent_polls):
                    host = f" on {self._store.get(f'host-{neighbour}').decode()}" if heard else ""
                    self.end_job(FAILED, self._timeout_message(f"rank {neighbour}{host}"), peer_lost=True)

    def _mind_the_store(self) -> None:
        """A call over a cut link never returns, so another thread has to count."""
        while not self._stopped.wait(_POLL_SECONDS):
            self._polls_unanswered += 1
            if self._is_too_long(self._polls_unanswered):
                lament = self._timeout_message(
                    f"rank 0's host, {os.environ.get('MASTER_ADDR', 'which holds the store')},"
                )
                end_process(FAILED, "\n".join(filter(None, [self._unreported, lament])))

    def _is_too_long(self, polls: int) -> bool:
        # Two healthy threads that poll at the same rate may miss each other once or twice.
        return polls > 2 and polls * _POLL_SECONDS >= self._timeout

    def _timeout_message(self, peer: str) -> str:
        return (
            f"error: {peer} has given rank {self._rank} no sign of life for {self._timeout:g} s (--peer_timeout): "
            f"it is dead, frozen or cut off. {HOW_TO_RESUME}"
        )


@contextmanager
def watching_peers(timeout: float, name: str) -> Iterator[None]:
    """For a run that the command has not started. `name` is the same on all ranks, and new each time.

    An exception passes through, and the ranks that do not share it end when they miss this one's beat.
    """
    import torch.distributed as dist

    if Heartbeat.running or dist.get_world_size() == 1:
        yield
        return
    watch = Heartbeat(timeout, name)
    try:
        yield
    except BaseException:
        watch.stop()
        raise
    watch.close()
