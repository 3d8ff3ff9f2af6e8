"""Forward and backward passes over micro-batches, weighted so that the layout does not change the result."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from dstrainer.api.task import Loss, Step
from dstrainer.data.loader import Batch, load_batches
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.training.bad_samples import report_unreadable_in_validation
from dstrainer.training.batch_plan import validation_plans
from dstrainer.training.state import Run
from dstrainer.utils.seeding import seed_host_and_device

_TRAINERS_NAMES = {"step", "loss", "lr", "grad_norm", "skipped", "skipped_steps", "step_seconds", "val_loss"}


class Sums:
    """A rank's summed losses and metrics, each with the count that it is a sum over."""

    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor | float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)

    def add(self, loss: Loss, batch: Batch) -> None:
        if taken := loss.metrics.keys() & _TRAINERS_NAMES:
            raise UserError(f"The trainer logs {min(taken)!r} itself. Give the task's metric another name.")
        if batch.count:
            for name, value in {**loss.metrics, "loss": loss.total}.items():
                # Left on the device, so that the next micro-batch need not wait for this one.
                self._sums[name] += value.detach().double() if isinstance(value, torch.Tensor) else value
                self._counts[name] += batch.count

    def means(self, world: HostGroup) -> dict[str, float]:
        sums, counts = defaultdict(list), defaultdict(list)
        for of_rank in world.all_gather(
            [(name, float(total), self._counts[name]) for name, total in self._sums.items()]
        ):
            for name, total, counted in of_rank:
                sums[name].append(total)
                counts[name].append(counted)
        return {name: sum(sums[name]) / math.fsum(counts[name]) for name in sums}


def accumulate_gradient(
    run: Run, batches: Sequence[Batch], step_count: float, trains: tuple[str, ...], turn: int
) -> Sums:
    sums = Sums()
    run.task.begin_step(Step(run.progress.step, run.config.seed, trains))
    for number, batch in enumerate(batches):
        seed_host_and_device(
            run.config.seed, f"dropout of turn {turn}" if turn else "dropout", run.progress.step, number, run.world.rank
        )
        loss = run.engine.forward(batch.content)
        if not loss.total.requires_grad:
            raise UserError(
                f"{type(run.task).__name__}.loss does not depend on any trained parameter of {' or '.join(trains)}."
            )
        sums.add(loss, batch)
        # Weighted before the backward pass: dividing afterwards overflows fp16 and clips the wrong norm.
        run.engine.backward(loss.total.float() * (run.world.size / step_count if batch.count else 0.0))
    return sums


def evaluate(run: Run) -> dict[str, float]:
    """Means over the validation samples, each counted once; those under a setting as `NAME/SETTING` too."""
    means: dict[str, float] = {}
    for setting in run.task.validation_settings():
        of_setting = _evaluate_under(run, setting)
        means = (means or of_setting) | {f"{name}/{setting}": value for name, value in of_setting.items()}
    return means or _evaluate_under(run, None)


def _evaluate_under(run: Run, setting: str | None) -> dict[str, float]:
    if run.val_data is None:
        raise UserError("The task has no validation data: give --task.val_data.")
    run.task.begin_step(Step(run.progress.step, run.config.seed, training=False, setting=setting))
    sums, unreadable = Sums(), []
    with run.engine.evaluating():
        for batch in load_batches(run.val_data, validation_plans(run)):
            seed_host_and_device(run.config.seed, "validation", batch.plan.places[0])
            sums.add(run.engine.forward(batch.content), batch)
            unreadable.append(batch.unreadable)
    report_unreadable_in_validation(run, unreadable)
    if not (means := sums.means(run.world)):
        raise UserError(f"{type(run.task).__name__}.count is 0 for every validation batch.")
    return means
