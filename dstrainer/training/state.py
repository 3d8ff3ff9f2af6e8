"""Everything that a running job consists of."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dstrainer.api.callback import Callback
from dstrainer.api.task import Task
from dstrainer.checkpoint.originals import Original
from dstrainer.checkpoint.save.async_saver import AsyncSaver
from dstrainer.checkpoint.store import CheckpointStore
from dstrainer.config import TrainConfig
from dstrainer.data.loader import BatchMaker
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.training.output_dir import OutputDir
from dstrainer.update.ema import Ema
from dstrainer.update.lr_schedules import Schedule
from dstrainer.zero.config.resolve import Settings
from dstrainer.zero.engine import Engine

_PATIENCE_FOR_PEERS = 10.0


@dataclass
class Progress:
    """Where the run stands. Each field is an entry of a checkpoint's run state."""

    step: int = 0
    samples_seen: int = 0
    # In the steps that were applied. None if the run continues a checkpoint that did not count them.
    tokens_seen: int | None = 0
    # Steps that changed nothing, and those among them whose batch was not tried again.
    skipped_steps: int = 0
    dropped_batches: int = 0
    validated_step: int | None = None
    # For data in buckets, the samples that this epoch has taken from each.
    cursors: list[int] = field(default_factory=list)
    # The indices of the samples that could not be read.
    unreadable: list[int] = field(default_factory=list)


@dataclass
class Run:
    task: Task
    world: HostGroup
    folder: OutputDir
    store: CheckpointStore
    settings: Settings
    engine: Engine
    ema: Ema | None
    saver: AsyncSaver
    train_data: BatchMaker
    val_data: BatchMaker | None
    identity: dict[str, Any]
    # The task's and callbacks' options, as config.yaml records them.
    components: dict[str, Any]
    # By key, where the values are that the training precision has rounded.
    originals: dict[str, Original] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    schedule: Schedule = field(init=False)
    callbacks: dict[str, Callback] = field(default_factory=dict)
    # Entries of the run state that pass from checkpoint to checkpoint.
    inherited: dict[str, Any] = field(default_factory=dict)
    saved_step: int | None = None
    # This rank's wishes, until all ranks agree on them at the end of a step.
    stop_reason: str | None = None
    save_requested: bool = False
    # The reason that all ranks have agreed to leave for.
    preempted_by: str | None = None

    @property
    def config(self) -> TrainConfig:
        return self.settings.config

    @property
    def sample_limit(self) -> int | None:
        epochs = self.config.max_epochs or (None if self.config.max_steps else 1)
        return epochs and epochs * len(self.train_data.samples)

    @property
    def total_steps(self) -> int:
        """The span of the schedule, which a dropped batch does not shorten."""
        limits = [self.config.max_steps] if self.config.max_steps else []
        if self.sample_limit:
            seen, size = self.progress.samples_seen, self.settings.global_batch_size
            if order := self.train_data.order:
                steps_left = order.steps_until(self.sample_limit, seen, self.progress.cursors, size)
            else:
                steps_left = -(-max(0, self.sample_limit - seen) // size)
            limits.append(self.progress.step + self.progress.dropped_batches + steps_left)
        return min(limits)

    @property
    def is_finished(self) -> bool:
        steps, samples = self.config.max_steps, self.sample_limit
        return bool((steps and self.progress.step >= steps) or (samples and self.progress.samples_seen >= samples))

    @property
    def is_over(self) -> bool:
        stop = self.config.stop_at_step
        return self.is_finished or self.preempted_by is not None or bool(stop and self.progress.step >= stop)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Lend the networks the average. The masters are not touched, unless they are the weights."""
        if self.ema is None:
            raise UserError("This run keeps no average of its weights: set --ema.decay.")
        self.saver.wait_until_streamed()
        fragments = self.engine.trained
        originals = [each.master.to("cpu", copy=True) if each.weight_is_master else each.master for each in fragments]
        completed = False
        try:
            self.ema.write_to_weights()
            self.engine.publish_weights()
            yield
            completed = True
        finally:
            for fragment, original in zip(fragments, originals, strict=True):
                fragment.weight.copy_(original)
            # An error on this rank alone leaves the others in some other collective.
            if completed or self.world.all_arrive_within(_PATIENCE_FOR_PEERS):
                self.engine.publish_weights()
