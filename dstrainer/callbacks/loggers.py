"""metrics.jsonl, TensorBoard and Weights & Biases. They run on rank 0, and continue across a resume."""

from __future__ import annotations

import json
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.errors import TrainingError, UserError
from dstrainer.training.checkpointing.snapshot import resolved_options
from dstrainer.training.state import Run
from dstrainer.utils.atomic_files import write_atomically
from dstrainer.utils.tensorboard_events import EventFile


@dataclass
class MetricsFile(Callback):
    run: Run

    def on_start(self, trainer: TrainerView) -> None:
        """Lines from after the checkpoint describe steps that will be taken again. They move to a file of their own."""
        path = self.run.folder.metrics
        # With surrogate escapes, a line that is not ours moves byte for byte.
        lines = path.read_text(encoding="utf-8", errors="surrogateescape").splitlines() if path.exists() else []
        kept, discarded = "", ""
        for line in lines:
            if line.isascii() and self._is_history(line):
                kept += line + "\n"
            else:
                discarded += line + "\n"
        if discarded:
            with path.with_suffix(".discarded.jsonl").open("a", encoding="utf-8", errors="surrogateescape") as file:
                file.write(discarded)
        write_atomically(path, kept.encode(), locked=True)

    def _is_history(self, line: str) -> bool:
        progress = self.run.progress
        try:
            record = json.loads(line)
            if "skipped" in record:
                # A run that is stopped while it skips has saved the count, and does not try those batches again.
                return bool(record["skipped_steps"] <= progress.skipped_steps and record["step"] <= progress.step + 1)
            if "val_loss" in record and record["step"] == progress.step:
                return progress.validated_step == progress.step
            return bool(progress.step and record["step"] <= progress.step)
        except (KeyError, TypeError, ValueError):
            return False

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        # JSON has no NaN.
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
        try:
            with self.run.folder.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite, default=float) + "\n")
        except OSError as error:
            raise TrainingError(
                f"Cannot write {self.run.folder.metrics}: {error.strerror}. The checkpoints are whole. Correct the "
                "cause, and run the same command to resume."
            ) from error


def _numbers(record: Mapping[str, Any]) -> dict[str, float]:
    """A skipped step's count is also in the line of the step that takes its place."""
    if "skipped" in record:
        return {}
    return {name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)}


@dataclass
class TensorBoard(Callback):
    run: Run
    _events: EventFile = field(init=False)

    def on_start(self, trainer: TrainerView) -> None:
        self._events = EventFile(self.run.folder.path / "tensorboard")
        self._events.hide_earlier_events(from_step=trainer.step and trainer.step + 1)

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        if values := [Summary.Value(tag=name, simple_value=value) for name, value in _numbers(record).items()]:
            self._events.add(record["step"], values)


@dataclass
class WeightsAndBiases(Callback):
    run: Run
    _id: str = field(default_factory=lambda: secrets.token_hex(8))
    _session: Any = None

    def on_start(self, trainer: TrainerView) -> None:
        try:
            import wandb
        except ImportError:
            raise UserError("--wandb.project needs the `wandb` extra: pip install wandb") from None
        config, folder = self.run.config.wandb, self.run.folder.path
        try:
            self._session = wandb.init(
                project=config.project,
                name=config.name or folder.name,
                id=self._id,
                resume="allow",
                dir=folder,
                config=resolved_options(self.run),
            )
        except wandb.errors.Error as error:
            raise UserError(f"--wandb.project {config.project}: {error}") from None
        # W&B's own step cannot go back, as a resume may.
        self._session.define_metric("*", step_metric="step")

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        if numbers := _numbers(record):
            self._session.log({"step": record["step"], **numbers})

    def on_end(self, trainer: TrainerView) -> None:
        self._session.finish()

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state["id"]
