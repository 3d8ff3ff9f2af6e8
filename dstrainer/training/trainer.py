"""The training loop."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

from torch import nn

from dstrainer.api.callback import Callback
from dstrainer.api.task import Task
from dstrainer.config import TrainConfig
from dstrainer.data.loader import Batch, load_batches
from dstrainer.distributed.launcher import launchers
from dstrainer.training.bad_samples import merge_causes, note_unreadable, unusable_count
from dstrainer.training.checkpointing.hooks import call_hook
from dstrainer.training.finish import announce_end, write_final_models
from dstrainer.training.setup import Run, open_run
from dstrainer.training.step import StepRunner
from dstrainer.training.step_metrics import RankReport, TurnResult, largest_costs, learning_metrics, total_tokens
from dstrainer.training.step_timer import StepTimer, peak_memory, throughput, with_background_seconds
from dstrainer.training.stop_request import StopRequest
from dstrainer.training.summary import summarize
from dstrainer.utils.hub_kernels import make_hub_kernels_opt_in
from dstrainer.utils.signals import StopSignals

logger = logging.getLogger(__name__)

Outcome = Literal["finished", "stopped", "preempted"]
T = TypeVar("T")


class Trainer:
    """Trains a task. Make one on every rank; all but `fit` is for callbacks to use while it runs.

    While it runs, `config` holds the values in force, such as the learning rate that the DeepSpeed file has supplied.
    `recorded` holds the task's and callbacks' options for config.yaml, which otherwise names only the task's class.
    """

    _run: Run
    _stop: StopRequest

    def __init__(
        self,
        task: Task,
        config: TrainConfig,
        callbacks: Sequence[Callback] = (),
        *,
        recorded: Mapping[str, Any] | None = None,
    ) -> None:
        make_hub_kernels_opt_in()
        self.task = task
        self.config = config
        self._user_callbacks = list(callbacks)
        class_path = f"{type(task).__module__}.{type(task).__qualname__}"
        self._recorded = dict(recorded or {"task": {"class_path": class_path}})
        # From a step's first forward pass until it is logged, the run's state is not one to save.
        self._is_within_step = False

    def fit(self) -> Outcome:
        """Train to the end, to `stop_at_step` or until preempted, from the newest checkpoint if there is one."""
        # Note the launchers now, so that their end can be noticed later.
        launchers()
        with ExitStack() as stack:
            signals = stack.enter_context(StopSignals())
            run = stack.enter_context(open_run(self.task, self.config, self._user_callbacks, self._recorded, self))
            self._run = run
            self._stop = StopRequest(signals, run.folder.path, self.config.max_minutes, run.world)
            stack.callback(setattr, self, "config", self.config)
            # A copy, so that a callback's assignment cannot change the length or the rates of one rank's run.
            resolved = run.settings.config
            self.config = replace(resolved, optimizer=replace(resolved.optimizer), schedule=replace(resolved.schedule))

            logger.info("%s", summarize(self.task, run))
            for callback in run.callbacks:
                # The loggers come first, and so are ready for what this hook logs.
                if run.loaded_path is not None:
                    call_hook(callback, "on_load_end", self, run.loaded_path)
                callback.on_start(self)
                stack.callback(callback.on_end, self)
            if run.validator.is_due_at_start:
                run.validator.validate(self)
            # State that cannot be stored should fail now, and not at the first save.
            run.checkpointer.snapshots.run_state()

            self._is_within_step = False
            try:
                self._train()
            except Exception:
                if not self._is_within_step:
                    run.checkpointer.save_after_error()
                raise
            return self._finish()

    def _train(self) -> None:
        run = self._run
        config = run.settings.config
        progress = run.progress
        runner = StepRunner(self.task, config, run.engine, run.updater, run.schedule, progress, run.world, self.log)
        plans = progress.position.micro_batches(run.world.rank, run.world.size)
        with closing(load_batches(progress.position.data, plans, config.loader_workers)) as loader:
            while not self._is_over:
                metrics = self._take_step(runner, loader)
                if runner.has_given_up or (progress.is_finished and progress.step == 0):
                    raise runner.too_many_skipped()
                if metrics is None:
                    self._stop.agree()
                    continue
                for callback in run.callbacks:
                    callback.on_step_end(self, metrics)

                # A stop comes before validation, which may outlast the time until the job is killed.
                self._stop.agree()
                if run.validator.is_due and not self._stop.reason:
                    run.validator.validate(self)
                    self._stop.agree()
                run.checkpointer.save_if_due(is_last_step=self._is_over)
        # The loop has done this, unless it was stopped, dropped its last batch or had no step left.
        if progress.is_finished:
            run.validator.validate(self)

    def _take_step(self, runner: StepRunner, loader: Iterator[Batch]) -> dict[str, float] | None:
        """Learn from the next global batch, and return the step's metrics. None if the batch had to be dropped."""
        run = self._run
        progress = run.progress
        timer = StepTimer(run.engine.device)
        with timer.on_host("data"):
            batches = list(islice(loader, run.settings.accumulation))
        count = self._gather_batch(batches)

        self._is_within_step = True
        # Forward, backward and update.
        turns = runner.learn(batches, count, timer)
        samples = progress.position.advance()
        metrics = None
        if turns:
            progress.step += 1
            metrics = self._gather_metrics(turns, batches, samples, timer)
            if progress.step % run.settings.config.log_every == 0 or progress.is_finished:
                self.log(metrics)
            run.validator.note_step()
        else:
            progress.dropped_batches += 1
        self._is_within_step = False
        return metrics

    def _gather_batch(self, batches: Sequence[Batch]) -> float:
        """The gather before the passes: note all ranks' unreadable samples, and return the global batch's count."""
        own_count = sum(batch.count for batch in batches)
        own_unreadable = merge_causes(batch.unreadable for batch in batches)
        of_ranks = self._run.world.all_gather((own_count, own_unreadable))
        note_unreadable(self._run.progress.position, merge_causes(unreadable for _, unreadable in of_ranks))
        return math.fsum(count for count, _ in of_ranks)

    def _gather_metrics(
        self, turns: list[TurnResult], batches: Sequence[Batch], samples: int, timer: StepTimer
    ) -> dict[str, float]:
        """The gather after the update: count all ranks' tokens, and return the step's line of metrics."""
        run = self._run
        progress = run.progress
        own_costs = with_background_seconds(timer.read(), run.updater.overlap)
        own_costs["checkpoint_stall_seconds"] = run.checkpointer.saver.take_stall_seconds()
        own_costs |= peak_memory(run.engine.device)
        own_tokens = [batch.tokens for batch in batches if batch.tokens is not None]
        reports = run.world.all_gather(RankReport(turns, own_costs, own_tokens))

        costs = largest_costs(reports)
        tokens = total_tokens(reports)
        if tokens is not None and progress.tokens_seen is not None:
            progress.tokens_seen += tokens
        metrics = throughput(costs["step_seconds"], samples, tokens, progress.tokens_seen)
        # In this order, so that a task that logs a throughput of its own keeps it.
        metrics |= learning_metrics(reports)
        metrics |= costs
        metrics["skipped_steps"] = progress.skipped_steps
        unusable = unusable_count(progress.position)
        if unusable:
            metrics["unreadable_samples"] = unusable
        return metrics

    def _finish(self) -> Outcome:
        """Commit the last checkpoint, and write the final model if the run has reached its end."""
        run = self._run
        saver = run.checkpointer.saver
        # An error of the last update must not go unnoticed in a run without checkpoints.
        run.updater.barrier.wait_for_update()
        run.checkpointer.save()
        run.checkpointer.finish()
        if run.progress.is_finished and run.settings.config.checkpoint.enabled:
            write_final_models(run.progress.step, run.store, run.folder, run.world)
        if saver.uploader:
            saver.uploader.drain()
        # No rank leaves before all have saved: a launcher kills the others when one exits with a status other than 0.
        run.world.barrier()
        run.checkpointer.hooks.raise_failure()
        announce_end(run.progress, self._stop.reason)
        if run.progress.is_finished:
            return "finished"
        return "preempted" if self._stop.reason else "stopped"

    @property
    def _is_over(self) -> bool:
        # A save hook that fails stops the run in order, and its error is raised once all is saved.
        is_stopped = self._stop.reason is not None or self._run.checkpointer.hooks.has_failed
        return is_stopped or not self._run.progress.has_steps_left

    @property
    def step(self) -> int:
        """Updates done, those before a resume included."""
        return self._run.progress.step

    @property
    def total_steps(self) -> int:
        return self._run.progress.total_steps

    @property
    def rank(self) -> int:
        return self._run.world.rank

    @property
    def networks(self) -> Mapping[str, nn.Module]:
        return self._run.engine.networks.by_name

    @property
    def output_dir(self) -> Path:
        return self._run.folder.path

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a line for this step to metrics.jsonl and the other logs."""
        for callback in self._run.callbacks:
            callback.on_log(self, {"step": self.step, **values})
        if "val_loss" in values:
            self._run.checkpointer.policy.note_validation_loss(self.step, values["val_loss"])

    def evaluate(self) -> dict[str, float]:
        """The mean loss and task metrics over the validation data. Call it on all ranks."""
        return self._run.evaluator.evaluate(self.step)

    def call(self, function: Callable[[Mapping[str, nn.Module]], T]) -> T:
        """Run `function(networks)` in eval mode without gradients, as for sampling. Call it on all ranks."""
        with self._run.engine.networks.evaluating():
            return self._run.engine.call(function)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, which must be small. Call it on all ranks."""
        return self._run.world.all_gather(value)

    def ema_weights(self) -> AbstractContextManager[None]:
        """A block in which the networks have the EMA weights. Enter it on all ranks."""
        return self._run.updater.ema_weights()

    def request_stop(self, reason: str = "a callback") -> None:
        """From any one rank: have all ranks save and leave at the end of this step."""
        self._stop.request(reason)

    def request_save(self) -> None:
        """From any one rank: have all ranks save at the end of this step."""
        self._run.checkpointer.request()
