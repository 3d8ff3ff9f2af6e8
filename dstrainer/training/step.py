"""One step's updates: a turn for each set of networks that the task names."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dstrainer.data.loader import Batch
from dstrainer.errors import TrainingError, UserError
from dstrainer.training.forward_backward import accumulate_gradient
from dstrainer.training.state import Run
from dstrainer.training.step_timer import StepTimer

Turn = tuple[str, ...]


@dataclass
class Updater:
    run: Run
    log: Callable[[dict[str, Any]], None]
    _dropped_in_a_row: Counter[Turn] = field(default_factory=Counter)

    def step(self, batches: Sequence[Batch], meter: StepTimer) -> dict[str, float] | None:
        """Learn from one global batch; None if it had to be dropped."""
        run = self.run
        stated = run.task.turns(run.progress.step)
        turns = [tuple(run.engine.trained_networks)] if stated is None else self._checked(stated)
        step_count = math.fsum(run.world.all_gather(sum(batch.count for batch in batches)))
        results = []
        for number, turn in enumerate(turns):
            metrics = self._take_turn(turn, number, batches, step_count, meter)
            self._dropped_in_a_row[turn] = 0 if metrics else self._dropped_in_a_row[turn] + 1
            if metrics:
                results.append(metrics | ({} if stated is None else {f"loss/{'+'.join(turn)}": metrics["loss"]}))
        if not results:
            return None
        return {name: value for metrics in results for name, value in metrics.items()} | {
            "loss": math.fsum(metrics["loss"] for metrics in results),
            "lr": results[0]["lr"],
            "grad_norm": math.hypot(*(metrics["grad_norm"] for metrics in results)),
        }

    @property
    def has_given_up(self) -> bool:
        return max(self._dropped_in_a_row.values()) >= self.run.config.max_skipped_steps

    def too_many_dropped(self) -> TrainingError:
        return TrainingError(
            f"{max(self._dropped_in_a_row.values())} steps in a row were skipped after step {self.run.progress.step}; "
            "the warnings say why. Check the data, lower --optimizer.lr, avoid fp16, or raise --max_skipped_steps."
        )

    def _checked(self, turns: Sequence[Sequence[str]]) -> list[Turn]:
        trained = self.run.engine.trained_networks
        if not turns or any(isinstance(turn, str) or not turn or set(turn) - set(trained) for turn in turns):
            raise UserError(
                f"{type(self.run.task).__name__}.turns gave {turns!r}. It must give lists of the networks that have "
                f"trained parameters, such as {[[name] for name in trained]}."
            )
        return [tuple(turn) for turn in turns]

    def _take_turn(
        self, turn: Turn, number: int, batches: Sequence[Batch], step_count: float, meter: StepTimer
    ) -> dict[str, float] | None:
        run, engine = self.run, self.run.engine
        if not step_count:
            self._log_skip(turn, "the batch has nothing to learn from")
            return None
        rates = run.schedule(run.progress.step)
        buffers_before = {key: buffer.clone() for key, buffer in engine.buffers().items()}
        scaler_before = engine.loss_scaler_state()
        while True:
            with engine.training_only(turn):
                sums = accumulate_gradient(run, batches, step_count, turn, number)
            run.saver.wait_until_streamed()
            scale, can_retry = engine.loss_scale, engine.can_lower_loss_scale
            with meter.timing("optimizer_seconds", on_device=True):
                update = engine.update(turn, rates, run.progress.step)
            metrics = sums.means(run.world)
            if update.applied:
                break
            # A non-finite batch would stay in BatchNorm's running statistics for good.
            for key, buffer in engine.buffers().items():
                buffer.data = buffers_before[key].clone()
            if not (can_retry and math.isfinite(metrics["loss"])):
                # The batch was at fault, and a scale driven to its floor would flush later gradients to zero.
                engine.load_loss_scaler_state(scaler_before)
                self._log_skip(turn, f"the {'gradient' if math.isfinite(metrics['loss']) else 'loss'} is not finite")
                return None
            self._log_skip(turn, f"the gradient overflowed at loss scale {scale:g}, so the batch is tried again")
        with meter.timing("ema_seconds"):
            if run.ema:
                run.ema.count_update(update.norms)
        metrics |= {"lr": rates.of(turn[0]).lr, "grad_norm": update.grad_norm}
        if run.config.networks or len(turn) < len(engine.trained_networks):
            for network, norm in update.norms.items():
                metrics |= {f"lr/{network}": rates.of(network).lr, f"grad_norm/{network}": norm}
        return metrics | ({"loss_scale": scale} if run.config.precision == "fp16" else {})

    def _log_skip(self, turn: Turn, reason: str) -> None:
        progress = self.run.progress
        progress.skipped_steps += 1
        if len(turn) < len(self.run.engine.trained_networks):
            reason = f"in the turn of {' and '.join(turn)}, {reason}"
        self.log({"step": progress.step + 1, "skipped": reason, "skipped_steps": progress.skipped_steps})
