"""What each rank reports of a step, and the line of metrics that the reports come to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dstrainer.training.loss_sums import Totals, means_over_ranks


@dataclass(frozen=True)
class TurnResult:
    """One rank's view of a turn that was applied."""

    totals: Totals
    # The learning rates, gradient norms and loss scale, which are the same on all ranks.
    update_figures: dict[str, float]
    # For a task that has several turns, such as "generator".
    name: str | None = None


@dataclass(frozen=True)
class RankReport:
    turns: list[TurnResult]
    # Seconds and peak bytes, under their names in the log.
    costs: dict[str, float]
    # Of each micro-batch for which the task counts them.
    tokens: list[int]


def learning_metrics(reports: Sequence[RankReport]) -> dict[str, float]:
    """The mean losses and task metrics, the rates and the norms. `loss` and `grad_norm` cover all turns."""
    metrics: dict[str, float] = {}
    turns = reports[0].turns
    losses = []
    for number, turn in enumerate(turns):
        means = means_over_ranks(report.turns[number].totals for report in reports)
        losses.append(means["loss"])
        metrics |= means | turn.update_figures
        if turn.name:
            metrics[f"loss/{turn.name}"] = means["loss"]
    metrics["loss"] = math.fsum(losses)
    metrics["lr"] = turns[0].update_figures["lr"]
    metrics["grad_norm"] = math.hypot(*(turn.update_figures["grad_norm"] for turn in turns))
    return metrics


def largest_costs(reports: Sequence[RankReport]) -> dict[str, float]:
    return {name: max(report.costs[name] for report in reports) for name in reports[0].costs}


def total_tokens(reports: Sequence[RankReport]) -> int | None:
    """None if the task counts none."""
    counts = [count for report in reports for count in report.tokens]
    return sum(counts) if counts else None
