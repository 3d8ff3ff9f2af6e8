"""One step's learning: forward and backward passes over its micro-batches, and then the update."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dstrainer.api.task import Step, Task
from dstrainer.config.resolved import ResolvedConfig
from dstrainer.data.loader import Batch
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import TrainingError, UserError
from dstrainer.training.loss_sums import LossSums, means_over_ranks
from dstrainer.training.progress import Progress
from dstrainer.training.step_metrics import TurnResult
from dstrainer.training.step_timer import StepTimer
from dstrainer.update.lr_schedules import Rates, Schedule
from dstrainer.update.updater import Updater, UpdateRequest, UpdateResult
from dstrainer.utils.seeding import seed_host_and_device
from dstrainer.zero.engine import Engine


@dataclass(frozen=True)
class _Turn:
    """The passes and the update of some networks. Most tasks have one turn a step, for all of theirs."""

    number: int
    networks: tuple[str, ...]
    # Whether the task has asked for it in `Task.turns`.
    is_named: bool


@dataclass
class StepRunner:
    """Learns from global batches. All ranks make the same calls."""

    task: Task
    config: ResolvedConfig
    engine: Engine
    updater: Updater
    schedule: Schedule
    progress: Progress
    world: HostGroup
    log: Callable[[dict[str, Any]], None]
    # By a turn's networks.
    _skipped_in_a_row: Counter[tuple[str, ...]] = field(default_factory=Counter)

    def learn(self, batches: Sequence[Batch], count: float, timer: StepTimer) -> list[TurnResult]:
        """Take each of the step's turns, and return those that were applied.

        `batches` are this rank's micro-batches, and `count` is the sum of all ranks' `Task.count`.
        """
        results = []
        for turn in self._turns():
            result = self._take_turn(turn, batches, count, timer)
            if result:
                self._skipped_in_a_row[turn.networks] = 0
                results.append(result)
            else:
                self._skipped_in_a_row[turn.networks] += 1
        return results

    @property
    def has_given_up(self) -> bool:
        """Whether a turn has been skipped --max_skipped_steps times in a row."""
        return max(self._skipped_in_a_row.values()) >= self.config.max_skipped_steps

    def too_many_skipped(self) -> TrainingError:
        return TrainingError(
            f"{max(self._skipped_in_a_row.values())} steps in a row were skipped after step {self.progress.step}; "
            "the warnings say why. Check the data, lower --optimizer.lr, avoid fp16, or raise --max_skipped_steps."
        )

    def _take_turn(self, turn: _Turn, batches: Sequence[Batch], count: float, timer: StepTimer) -> TurnResult | None:
        """None if the turn had to be skipped. After an fp16 overflow it is tried again, at a lower loss scale."""
        if not count:
            self._log_skip(turn, "the batch has nothing to learn from")
            return None
        networks = self.engine.networks
        scaler = self.engine.loss_scaler
        rates = self.schedule(self.progress.step)
        request = UpdateRequest(networks.keys_trained_by(turn.networks), rates, self.progress.step)
        buffers_before = {key: buffer.clone() for key, buffer in networks.buffers().items()}
        scaler_before = scaler.state_dict()

        while True:
            loss_scale = scaler.scale
            can_retry = scaler.can_lower
            with networks.training_only(turn.networks):
                sums = self._forward_backward(turn, batches, count)
            # The update would wait here too, and the time would count as the optimizer's.
            self.updater.barrier.wait()
            with timer.on_device("optimizer"):
                update = self.updater.update(request)
            totals = sums.read()
            if update.applied:
                if self.updater.ema:
                    with timer.on_device("ema"):
                        self.updater.update_ema(update.norms)
                figures = self._update_figures(turn, rates, update, loss_scale)
                return TurnResult(totals, figures, "+".join(turn.networks) if turn.is_named else None)

            # A non-finite batch would stay in BatchNorm's running statistics for good.
            for key, buffer in networks.buffers().items():
                buffer.data = buffers_before[key].clone()
            is_loss_finite = math.isfinite(means_over_ranks(self.world.all_gather(totals))["loss"])
            if not (can_retry and is_loss_finite):
                # The batch was at fault, and a scale driven to its floor would flush later gradients to zero.
                scaler.load_state_dict(scaler_before)
                self._log_skip(turn, f"the {'gradient' if is_loss_finite else 'loss'} is not finite")
                return None
            self._log_skip(turn, f"the gradient overflowed at loss scale {loss_scale:g}, so the batch is tried again")

    def _forward_backward(self, turn: _Turn, batches: Sequence[Batch], count: float) -> LossSums:
        """Accumulate the gradient of the mean loss over all ranks' micro-batches, whatever their layout."""
        step = self.progress.step
        seed = self.config.seed
        purpose = f"dropout of turn {turn.number}" if turn.number else "dropout"
        sums = LossSums()
        self.task.begin_step(Step(step, seed, turn.networks))
        for number, batch in enumerate(batches):
            seed_host_and_device(seed, purpose, step, number, self.world.rank)
            loss = self.engine.forward(batch.content)
            if not loss.total.requires_grad:
                raise UserError(
                    f"{type(self.task).__name__}.loss does not depend on any trained parameter of "
                    f"{' or '.join(turn.networks)}."
                )
            sums.add(loss, batch.count)
            # Weighted before the backward pass: dividing afterwards overflows fp16 and clips the wrong norm.
            # The world size undoes DeepSpeed's average over the ranks.
            weight = self.world.size / count if batch.count else 0.0
            self.updater.begin_backward()
            self.engine.backward(loss.total.float() * weight)
        return sums

    def _turns(self) -> list[_Turn]:
        trained = self.engine.networks.trained
        stated = self.task.turns(self.progress.step)
        if stated is None:
            return [_Turn(0, tuple(trained), is_named=False)]

        def is_valid(names: Sequence[str]) -> bool:
            return not isinstance(names, str) and bool(names) and set(names) <= set(trained)

        if not stated or not all(map(is_valid, stated)):
            raise UserError(
                f"{type(self.task).__name__}.turns gave {stated!r}. It must give lists of the networks that have "
                f"trained parameters, such as {[[name] for name in trained]}."
            )
        return [_Turn(number, tuple(names), is_named=True) for number, names in enumerate(stated)]

    def _update_figures(self, turn: _Turn, rates: Rates, update: UpdateResult, loss_scale: float) -> dict[str, float]:
        figures = {"lr": rates.of(turn.networks[0]).lr, "grad_norm": update.grad_norm}
        if self.config.networks or self._is_partial(turn):
            for network, norm in update.norms.items():
                figures[f"lr/{network}"] = rates.of(network).lr
                figures[f"grad_norm/{network}"] = norm
        if self.config.precision == "fp16":
            figures["loss_scale"] = loss_scale
        return figures

    def _is_partial(self, turn: _Turn) -> bool:
        return len(turn.networks) < len(self.engine.networks.trained)

    def _log_skip(self, turn: _Turn, reason: str) -> None:
        self.progress.skipped_steps += 1
        if self._is_partial(turn):
            reason = f"in the turn of {' and '.join(turn.networks)}, {reason}"
        self.log({"step": self.progress.step + 1, "skipped": reason, "skipped_steps": self.progress.skipped_steps})
