"""Sum a task's losses and metrics over micro-batches, and average them over all ranks' counts."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch

from dstrainer.api.task import Loss
from dstrainer.errors import UserError

_TRAINERS_NAMES = {"step", "loss", "lr", "grad_norm", "skipped", "skipped_steps", "step_seconds", "val_loss"}

# By name, one rank's sum and the count that it is a sum over.
Totals = dict[str, tuple[float, float]]


class LossSums:
    """One rank's sums. They stay on the device, so that a micro-batch need not wait for the one before."""

    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor | float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)

    def add(self, loss: Loss, count: float) -> None:
        """Add one micro-batch. Padding has a count of 0, and adds nothing."""
        taken = loss.metrics.keys() & _TRAINERS_NAMES
        if taken:
            raise UserError(f"The trainer logs {min(taken)!r} itself. Give the task's metric another name.")
        if not count:
            return
        for name, value in {**loss.metrics, "loss": loss.total}.items():
            self._sums[name] += value.detach().double() if isinstance(value, torch.Tensor) else value
            self._counts[name] += count

    def read(self) -> Totals:
        """The sums as numbers. This waits for the device."""
        return {name: (float(total), self._counts[name]) for name, total in self._sums.items()}


def means_over_ranks(of_ranks: Iterable[Totals]) -> dict[str, float]:
    sums = defaultdict(list)
    counts = defaultdict(list)
    for totals in of_ranks:
        for name, (total, count) in totals.items():
            sums[name].append(total)
            counts[name].append(count)
    return {name: sum(sums[name]) / math.fsum(counts[name]) for name in sums}
