"""The callbacks of every run, in their order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dstrainer.api.callback import Callback
from dstrainer.callbacks.loggers import MetricsFile, TensorBoard, WeightsAndBiases
from dstrainer.callbacks.progress_bar import ProgressDisplay
from dstrainer.callbacks.slow_ema_warning import EmaCost
from dstrainer.training.checkpointing.policy import CheckpointPolicy
from dstrainer.training.preemption import Preemption
from dstrainer.training.state import Run
from dstrainer.training.validation import Validation
from dstrainer.utils.signals import StopSignals


def attach_callbacks(
    run: Run, users: Sequence[Callback], signals: StopSignals, resumed: Mapping[str, Any]
) -> tuple[Preemption, Validation, CheckpointPolicy]:
    """The checkpoint comes last, so that it holds what the others have made of the step.

    `resumed` is the run state of the checkpoint that the run continues, or empty.
    """
    loggers: list[Callback] = []
    if run.world.is_main:
        loggers = [MetricsFile(run), TensorBoard(run), ProgressDisplay(), EmaCost()]
        if run.config.wandb.project:
            loggers.append(WeightsAndBiases(run))
    preemption, validation, policy = Preemption(run, signals), Validation(run), CheckpointPolicy(run)
    # A stop is agreed on before validation, which may outlast the time until KILL, and again after it.
    ours = _by_class_name([preemption, validation, preemption, policy], "dstrainer.")
    run.callbacks = _by_class_name(loggers, "dstrainer.") | _by_class_name(users) | ours
    states = resumed.get("callbacks", {})
    for name, callback in run.callbacks.items():
        if name in states:
            callback.load_state_dict(states[name])
    if "config" in resumed:
        policy.keep_what_was_kept(resumed["config"])
    return preemption, validation, policy


def _by_class_name(callbacks: Sequence[Callback], prefix: str = "") -> dict[str, Callback]:
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = prefix + type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return named
