"""The training loop."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

from torch import nn

from dstrainer.api.callback import Callback
from dstrainer.api.task import Task
from dstrainer.config import TrainConfig
from dstrainer.data.loader import Batch, load_batches
from dstrainer.distributed.launcher import launchers
from dstrainer.training.bad_samples import count_unreadable
from dstrainer.training.batch_plan import advance, training_plans
from dstrainer.training.checkpointing.snapshot import run_state
from dstrainer.training.default_callbacks import attach_callbacks
from dstrainer.training.finish import wrap_up
from dstrainer.training.forward_backward import evaluate
from dstrainer.training.preemption import Preemption
from dstrainer.training.setup import open_run
from dstrainer.training.state import Run
from dstrainer.training.step import Updater
from dstrainer.training.step_timer import StepTimer, throughput
from dstrainer.training.summary import summarize
from dstrainer.training.validation import Validation
from dstrainer.utils.hub_kernels import make_hub_kernels_opt_in
from dstrainer.utils.signals import StopSignals

logger = logging.getLogger(__name__)

Outcome = Literal["finished", "stopped", "preempted"]
T = TypeVar("T")


class Trainer:
    """Trains a task. Make one on every rank; all but `fit` is for callbacks to use while it runs.

    `recorded` holds the task's and callbacks' options for config.yaml, which otherwise names only the task's class.
    """

    _run: Run

    def __init__(
        self,
        task: Task,
        config: TrainConfig,
        callbacks: Sequence[Callback] = (),
        *,
        recorded: Mapping[str, Any] | None = None,
    ) -> None:
        make_hub_kernels_opt_in()
        self.task, self.config = task, config
        self._user_callbacks = list(callbacks)
        # From a step's first forward pass until it is logged, the run's state is not one to save.
        self._is_within_step = False
        self._recorded = dict(
            recorded or {"task": {"class_path": f"{type(task).__module__}.{type(task).__qualname__}"}}
        )

    def fit(self) -> Outcome:
        """Train to the end, to `stop_at_step` or until preempted, from the newest checkpoint if there is one."""
        # They can be found only while they are there.
        launchers()
        with ExitStack() as stack:
            signals = stack.enter_context(StopSignals())
            run, source = stack.enter_context(open_run(self.task, self.config, self._recorded))
            self._run = run
            users = [*self.task.callbacks(), *self._user_callbacks]
            preemption, validation, policy = attach_callbacks(run, users, signals, source.run_state if source else {})
            logger.info("%s", summarize(run))
            for callback in run.callbacks.values():
                callback.on_start(self)
                stack.callback(callback.on_end, self)
            # State that cannot be stored should fail now, and not at the first save.
            run_state(run)
            try:
                with closing(load_batches(run.train_data, training_plans(run), run.config.loader_workers)) as batches:
                    self._train(batches, preemption, validation)
                # The loop has validated and saved, unless it was preempted, dropped its last batch or had no step left.
                if run.is_finished:
                    validation.validate(self)
            except Exception:
                if not self._is_within_step:
                    policy.save_after_error()
                raise
            policy.save()
            wrap_up(run)
            return "finished" if run.is_finished else "preempted" if run.preempted_by else "stopped"

    def _train(self, batches: Iterator[Batch], preemption: Preemption, validation: Validation) -> None:
        run, progress = self._run, self._run.progress
        updater = Updater(run, self.log)
        self._is_within_step = False
        while not run.is_over:
            meter = StepTimer()
            with meter.timing("data_seconds"):
                of_step = list(islice(batches, run.settings.accumulation))
            unreadable = count_unreadable(run, (batch.unreadable for batch in of_step))
            self._is_within_step = True
            metrics = updater.step(of_step, meter)
            samples = advance(run)
            if metrics is None:
                progress.dropped_batches += 1
                self._is_within_step = False
                if updater.has_given_up or (run.is_finished and not progress.step):
                    raise updater.too_many_dropped()
                preemption.agree()
                continue
            progress.step += 1
            costs, tokens = meter.read(run, of_step)
            if tokens is not None and progress.tokens_seen is not None:
                progress.tokens_seen += tokens
            # A task that logs a throughput of its own keeps it.
            metrics = throughput(costs["step_seconds"], samples, tokens, progress.tokens_seen) | metrics
            metrics |= costs | {"skipped_steps": progress.skipped_steps} | unreadable
            if progress.step % run.config.log_every == 0 or run.is_finished:
                self.log(metrics)
            validation.note_step()
            self._is_within_step = False
            if updater.has_given_up:
                raise updater.too_many_dropped()
            for callback in run.callbacks.values():
                callback.on_step_end(self, metrics)

    @property
    def step(self) -> int:
        """Updates done, those before a resume included."""
        return self._run.progress.step

    @property
    def total_steps(self) -> int:
        return self._run.total_steps

    @property
    def rank(self) -> int:
        return self._run.world.rank

    @property
    def networks(self) -> Mapping[str, nn.Module]:
        return self._run.engine.networks

    @property
    def output_dir(self) -> Path:
        return self._run.folder.path

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a line for this step to metrics.jsonl and the other logs."""
        for callback in self._run.callbacks.values():
            callback.on_log(self, {"step": self.step, **values})

    def evaluate(self) -> dict[str, float]:
        """The mean loss and task metrics over the validation data. Call it on all ranks."""
        return evaluate(self._run)

    def call(self, function: Callable[[Mapping[str, nn.Module]], T]) -> T:
        """Run `function(networks)` in eval mode without gradients, as for sampling. Call it on all ranks."""
        with self._run.engine.evaluating():
            return self._run.engine.call(function)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, which must be small. Call it on all ranks."""
        return self._run.world.all_gather(value)

    def ema_weights(self) -> AbstractContextManager[None]:
        """A block in which the networks have the averaged weights. Enter it on all ranks."""
        return self._run.ema_weights()

    def request_stop(self, reason: str = "a callback") -> None:
        """From any one rank: have all ranks save and leave at the end of this step."""
        self._run.stop_reason = reason

    def request_save(self) -> None:
        """From any one rank: have all ranks save at the end of this step."""
        self._run.save_requested = True
