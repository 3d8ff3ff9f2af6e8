"""The one place where the loop waits for background work on the training state."""

from collections import deque
from collections.abc import Callable

from dstrainer.update.worker import UpdateWorker


class StateBarrier:
    """Orders access to the masters, the optimizer state and the EMA weights within a rank.

    Work that goes on using them in the background, such as a save, calls `hold`. An update, a save and an EMA swap
    each call `wait` first. All ranks make the same calls, so a holder's function may contain a collective.
    """

    def __init__(self, worker: UpdateWorker | None) -> None:
        self._worker = worker
        self._holders: deque[Callable[[], None]] = deque()

    def hold(self, wait_until_released: Callable[[], None]) -> None:
        """Make the next `wait` call this function, which returns once the work has let go of the state."""
        self._holders.append(wait_until_released)

    @property
    def update_has_failed(self) -> bool:
        return self._worker is not None and self._worker.has_failed

    def wait_for_update(self) -> None:
        """Return once an overlapped update has ended. If one has failed, this raises every time."""
        if self._worker:
            self._worker.wait()

    def wait(self) -> None:
        self.wait_for_update()
        while self._holders:
            wait_until_released = self._holders.popleft()
            wait_until_released()
