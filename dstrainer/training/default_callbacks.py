"""The callbacks of a run, under the names by which checkpoints store their state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dstrainer.api.callback import Callback
from dstrainer.callbacks.loggers import MetricsFile, TensorBoard, WeightsAndBiases
from dstrainer.callbacks.progress_bar import ProgressDisplay
from dstrainer.callbacks.slow_ema_warning import EmaCost
from dstrainer.training.output_dir import OutputDir
from dstrainer.training.progress import Progress


def make_loggers(folder: OutputDir, progress: Progress, options: Mapping[str, Any]) -> list[Callback]:
    """Rank 0's built-in callbacks. `progress` is where the run starts, and `options` are its resolved ones."""
    metrics_file = MetricsFile(folder.metrics, progress.skipped_steps, progress.validated_step)
    loggers = [metrics_file, TensorBoard(), ProgressDisplay(), EmaCost()]
    if progress.config.wandb.project:
        loggers.append(WeightsAndBiases(options))
    return loggers


def by_class_name(callbacks: Sequence[Callback], prefix: str = "") -> dict[str, Callback]:
    """The second callback of a class is `NAME#2`."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = prefix + type(callback).__name__
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name}#{seen[name]}"
        named[name] = callback
    return named
