"""Learning-rate schedules as pure functions of the step, so that they have no state to store."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dstrainer.config import OptimizerConfig, ScheduleConfig
from dstrainer.config.resolved import ResolvedConfig


@dataclass(frozen=True)
class Rates:
    """One update's learning rate, and its betas if the schedule moves them."""

    lr: float
    betas: tuple[float, float] | None = None
    # Those of the networks that have settings of their own.
    networks: Mapping[str, "Rates"] = field(default_factory=dict)
    # Under a user's own loop, each group's lr, betas, eps and weight_decay. They overrule all else.
    groups: Sequence[Mapping[str, Any]] = ()

    def of(self, network: str) -> "Rates":
        return self.networks.get(network, self)


# Takes the number of updates done so far.
Schedule = Callable[[int], Rates]


def schedule_from_options(config: ResolvedConfig, total_steps: int) -> Schedule:
    """The schedule that --optimizer.lr and the --schedule options describe."""
    peak = config.optimizer.lr * batch_lr_factor(config.optimizer, config.global_batch_size)
    return lambda steps_done: Rates(peak * lr_ratio(config.schedule, steps_done, total_steps))


def lr_ratio(config: ScheduleConfig, steps_done: int, total_steps: int) -> float:
    """The next update's share of the peak rate. No update has a rate of zero."""
    warmup = config.warmup_steps or 0
    if steps_done < warmup:
        return (steps_done + 1) / warmup
    progress = min(1.0, (steps_done - warmup) / max(1, total_steps - warmup))
    match config.name:
        case "linear":
            shape = 1 - progress
        case "polynomial":
            shape = (1 - progress) ** config.power
        case "cosine":
            shape = _cosine(progress)
        case "cosine_with_restarts":
            span = max(1, total_steps - warmup)
            shape = _cosine((steps_done - warmup) * config.cycles % span / span)
        case _:
            shape = 1.0
    floor = config.min_ratio or 0.0
    return floor + (1 - floor) * shape


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def batch_lr_factor(config: OptimizerConfig, global_batch_size: int) -> float:
    """The factor by which --optimizer.lr_scaling multiplies the rate."""
    exponent = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}[config.lr_scaling]
    return math.pow(global_batch_size / config.lr_base_batch_size, exponent)
