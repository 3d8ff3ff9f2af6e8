"""Call the callbacks' hooks around a save and a load."""

import logging
from collections.abc import Sequence
from typing import Any

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.checkpoint.directory import CheckpointDir
from dstrainer.checkpoint.location import Location
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import TrainingError

logger = logging.getLogger(__name__)

# How long a rank whose hook has failed waits for the others. Theirs may be slow, or stuck in a collective without it.
_PEERS_TIMEOUT_SECONDS = 300.0


def call_hook(callback: Callback, hook: str, *arguments: Any) -> None:
    """An object that does not derive from Callback may lack the hook."""
    if hasattr(callback, hook):
        getattr(callback, hook)(*arguments)


class CheckpointHooks:
    """All ranks make the same calls. A save hook's error is kept until `raise_failure`, so that the save can go on."""

    def __init__(self, callbacks: Sequence[Callback], trainer: TrainerView, checkpoint_dir: CheckpointDir) -> None:
        self._callbacks = callbacks
        self._trainer = trainer
        self._checkpoint_dir = checkpoint_dir
        # A group of its own: a rank whose hook has failed uses it while the others may be in that hook's collectives.
        self._world = HostGroup()
        # The first one. It is set on all ranks or on none.
        self._failure: Exception | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def before_load(self, path: Location) -> None:
        self._call_all("on_load_start", path)
        self.raise_failure()

    def before_save(self, step: int) -> None:
        self._call_all("on_save_start", self._trainer, self._checkpoint_dir.checkpoint(step), step)

    def after_save(self, step: int) -> None:
        self._call_all("on_save_end", self._trainer, self._checkpoint_dir.checkpoint(step), step)

    def close(self) -> None:
        self._world.close()

    def _call_all(self, hook: str, *arguments: Any) -> None:
        own_error = None
        own_message = None
        for callback in self._callbacks:
            try:
                call_hook(callback, hook, *arguments)
            except Exception as error:
                message = f"{type(callback).__name__}.{hook} failed on rank {self._world.rank}: {error!r}."
                logger.error("%s", message)
                if own_error is None:
                    own_error = error
                    own_message = message
        if not self._has_any_rank_failed(own_error):
            return
        first_message = next(message for message in self._world.all_gather(own_message) if message)
        if self._failure is None:
            self._failure = own_error or TrainingError(first_message)

    def _has_any_rank_failed(self, own_error: Exception | None) -> bool:
        # Not through the rendezvous store: that may have ended with the launcher, and this save is then the last.
        if own_error is None:
            return self._world.any(False)
        try:
            return self._world.any_within(True, _PEERS_TIMEOUT_SECONDS)
        except RuntimeError:
            raise own_error from None
