"""The thread on which the update and the EMA run behind the next forward pass."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import nullcontext

import torch

_CLOSE_TIMEOUT_SECONDS = 60.0


class UpdateWorker:
    """Runs jobs in order. After one has failed the state is unusable, so every later wait raises its error."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._jobs: queue.SimpleQueue[tuple[str, Callable[[], None]] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._unfinished = 0
        self._error: BaseException | None = None
        # The parameters that have yet to get their new weights, and the event behind each upload that may be under way.
        self._stale: set[str] = set()
        self._uploads: dict[str, torch.Event] = {}
        # By the jobs' names.
        self._seconds: Counter[str] = Counter()
        self.waited_seconds = 0.0
        self._thread = threading.Thread(target=self._serve, name="dstrainer-update", daemon=True)
        self._thread.start()

    def submit(self, name: str, job: Callable[[], None], writes: Collection[str] = ()) -> None:
        """Queue a job. It must report each parameter in `writes` to `note_written`."""
        with self._changed:
            self._unfinished += 1
            self._stale.update(writes)
        self._jobs.put((name, job))

    def note_written(self, keys: list[str]) -> None:
        if not keys:
            return
        with self._changed:
            if self._device.type != "cpu":
                self._uploads |= dict.fromkeys(keys, torch.accelerator.current_stream().record_event())
            self._stale.difference_update(keys)
            self._changed.notify_all()

    def wait_for_weight(self, key: str) -> None:
        """Return once any stream, and the host, can read the parameter's new weights."""
        self._wait(lambda: key not in self._stale, [key])

    def wait_for_weights(self) -> None:
        """Return once all weights are new, which frees the gradient buffer. State may still be on its way to disk."""
        self._wait(lambda: not self._stale)

    def wait(self) -> None:
        self._wait(lambda: not self._unfinished)

    def take_seconds(self) -> Counter[str]:
        """The time of the jobs that have ended since the last call."""
        with self._changed:
            seconds = self._seconds
            self._seconds = Counter()
        return seconds

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @property
    def has_ended_well(self) -> bool:
        return not self._unfinished and self._error is None

    def close(self) -> None:
        self._jobs.put(None)
        # A job that waits for a rank that has gone never ends.
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _wait(self, is_done: Callable[[], bool], keys: list[str] | None = None) -> None:
        started = time.perf_counter()
        with self._changed:
            self._changed.wait_for(lambda: self._error or is_done())
            if self._error:
                raise self._error
            awaited = [key for key in keys or self._uploads if key in self._uploads]
            uploads = [self._uploads.pop(key) for key in awaited]
        # One stream has them in order, so the last stands for all.
        if uploads and not uploads[-1].query():
            uploads[-1].synchronize()
        self.waited_seconds += time.perf_counter() - started

    def _serve(self) -> None:
        stream = None
        while entry := self._jobs.get():
            name, job = entry
            started = time.perf_counter()
            try:
                if self._error is None:
                    stream = stream or self._open_stream()
                    with stream or nullcontext():
                        job()
                    if stream:
                        stream.synchronize()
            except BaseException as error:
                self._error = error
            with self._changed:
                self._seconds[name] += time.perf_counter() - started  # type: ignore[assignment]
                self._unfinished -= 1
                self._changed.notify_all()

    def _open_stream(self) -> torch.Stream | None:
        if self._device.type == "cpu":
            return None
        # A new thread starts on device 0, and would make a context there.
        torch.accelerator.set_device_index(self._device)
        return torch.Stream(self._device)
