"""metrics.jsonl, TensorBoard and Weights & Biases. They run on rank 0, and continue across a resume."""

import json
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.errors import TrainingError, UserError
from dstrainer.utils.atomic_files import write_atomically
from dstrainer.utils.tensorboard_events import EventFile


@dataclass
class MetricsFile(Callback):
    """Appends each record to metrics.jsonl. The two counters are those of the checkpoint that the run resumes."""

    path: Path
    skipped_steps: int
    validated_step: int | None

    def on_start(self, trainer: TrainerView) -> None:
        """Move the lines from after the checkpoint to a file of their own, since those steps will be taken again."""
        # With surrogate escapes, a line that is not ours moves byte for byte.
        text = self.path.read_text(encoding="utf-8", errors="surrogateescape") if self.path.exists() else ""
        kept = []
        discarded = []
        for line in text.splitlines():
            if line.isascii() and self._is_history(line, trainer.step):
                kept.append(line + "\n")
            else:
                discarded.append(line + "\n")
        if discarded:
            side_file = self.path.with_suffix(".discarded.jsonl")
            with side_file.open("a", encoding="utf-8", errors="surrogateescape") as file:
                file.write("".join(discarded))
        write_atomically(self.path, "".join(kept).encode(), locked=True)

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        values = {name: _finite_or_none(value) for name, value in record.items()}
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(values, default=float) + "\n")
        except OSError as error:
            raise TrainingError(
                f"Cannot write {self.path}: {error.strerror}. The checkpoints are whole. Correct the cause, and run "
                "the same command to resume."
            ) from error

    def _is_history(self, line: str, step: int) -> bool:
        """Whether the line describes something that the checkpoint of that step includes."""
        try:
            record = json.loads(line)
            if "skipped" in record:
                # A run that is stopped while it skips has saved the count, and does not try those batches again.
                return bool(record["skipped_steps"] <= self.skipped_steps and record["step"] <= step + 1)
            if "val_loss" in record and record["step"] == step:
                return self.validated_step == step
            return bool(step > 0 and record["step"] <= step)
        except (KeyError, TypeError, ValueError):
            return False


def _finite_or_none(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _numbers(record: Mapping[str, Any]) -> dict[str, float]:
    """The values to plot. A skipped step has none: its count is also in the line of the step that takes its place."""
    if "skipped" in record:
        return {}
    return {name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)}


class TensorBoard(Callback):
    """Writes each record's numbers to `tensorboard/` in the run's folder."""

    _events: EventFile

    def on_start(self, trainer: TrainerView) -> None:
        self._events = EventFile(trainer.output_dir / "tensorboard")
        # A run that starts afresh hides the validation of step 0 too.
        self._events.hide_earlier_events(from_step=trainer.step + 1 if trainer.step else 0)

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in _numbers(record).items()]
        if values:
            self._events.add(record["step"], values)


@dataclass
class WeightsAndBiases(Callback):
    """Logs to one W&B run, whose id checkpoints keep. They store it under this class's name."""

    # The run's resolved options.
    options: Mapping[str, Any]
    _id: str = field(default_factory=lambda: secrets.token_hex(8))
    _session: Any = None

    def on_start(self, trainer: TrainerView) -> None:
        try:
            import wandb
        except ImportError:
            raise UserError("--wandb.project needs the `wandb` extra: pip install wandb") from None
        config = trainer.config.wandb
        folder = trainer.output_dir
        try:
            self._session = wandb.init(
                project=config.project,
                name=config.name or folder.name,
                id=self._id,
                resume="allow",
                dir=folder,
                config=dict(self.options),
            )
        except wandb.errors.Error as error:
            raise UserError(f"--wandb.project {config.project}: {error}") from None
        # W&B's own step cannot go back, as a resume may.
        self._session.define_metric("*", step_metric="step")

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        numbers = _numbers(record)
        if numbers:
            self._session.log({"step": record["step"], **numbers})

    def on_end(self, trainer: TrainerView) -> None:
        self._session.finish()

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state["id"]
