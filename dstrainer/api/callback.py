"""The hooks that a run offers, and what a hook can see of the run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from dstrainer.config import TrainConfig

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")


class TrainerView(Protocol):
    """The part of `Trainer` that is meant for callbacks. `Trainer` documents each member."""

    @property
    def task(self) -> Any: ...

    @property
    def config(self) -> TrainConfig:
        """A `ResolvedConfig`: the options in force, with none left open."""

    @property
    def step(self) -> int: ...

    @property
    def total_steps(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def networks(self) -> Mapping[str, nn.Module]: ...

    @property
    def output_dir(self) -> Path: ...

    def log(self, values: Mapping[str, Any]) -> None: ...

    def evaluate(self) -> dict[str, float]: ...

    def call(self, function: Callable[[Mapping[str, nn.Module]], T]) -> T: ...

    def all_gather(self, value: T) -> list[T]: ...

    def ema_weights(self) -> AbstractContextManager[None]: ...

    def request_stop(self, reason: str = ...) -> None: ...

    def request_save(self) -> None: ...


class Callback:
    """Observes a run. Override any of these methods; each is called on every rank."""

    def on_start(self, trainer: TrainerView) -> None:
        """Before the first step, after a checkpoint has been loaded."""

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        """After each update, before that step's validation and checkpoint."""

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        """For each line of metrics.jsonl: a step, a skipped step or a validation."""

    def on_save_start(self, trainer: TrainerView, path: Path, step: int) -> None:
        """Before the state is taken for the checkpoint of this step. `path` does not exist yet."""

    def on_save_end(self, trainer: TrainerView, path: Path, step: int) -> None:
        """Once the checkpoint of `step` is committed. It is saved in the background, so the run may be further on."""

    def on_load_start(self, path: Path | str) -> None:
        """Before a resume or --init_from reads the weights at this path or URL. There is no run to look at yet."""

    def on_load_end(self, trainer: TrainerView, path: Path | str) -> None:
        """Once they are loaded, just before `on_start`. After --init_from, `trainer.step` is 0."""

    def on_end(self, trainer: TrainerView) -> None:
        """When a run that has started ends, for whatever reason. Other ranks may be gone."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in each checkpoint. Rank 0's are stored, and all ranks get them back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
