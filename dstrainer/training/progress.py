"""A run's counters, and when they say that it is done."""

from dataclasses import dataclass, replace

from dstrainer.checkpoint.run_state import RunState
from dstrainer.config import TrainConfig
from dstrainer.training.data_position import DataPosition


@dataclass
class Progress:
    """The counters are the same on all ranks. `RunState` says what each one counts."""

    config: TrainConfig
    position: DataPosition
    step: int = 0
    tokens_seen: int | None = 0
    skipped_steps: int = 0
    dropped_batches: int = 0
    validated_step: int | None = None

    @property
    def total_steps(self) -> int:
        """The span of the schedule, which a dropped batch does not shorten."""
        limits = [self.config.max_steps] if self.config.max_steps else []
        steps_left = self.position.steps_left()
        if steps_left is not None:
            limits.append(self.step + self.dropped_batches + steps_left)
        return min(limits)

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached --max_steps or the end of its last epoch."""
        return self._has_reached(self.config.max_steps) or self.position.is_at_end

    @property
    def has_steps_left(self) -> bool:
        return not self.is_finished and not self._has_reached(self.config.stop_at_step)

    def written_into(self, state: RunState) -> RunState:
        """A copy of the run state, with these counters."""
        return replace(
            state,
            step=self.step,
            samples_seen=self.position.samples_seen,
            tokens_seen=self.tokens_seen,
            skipped_steps=self.skipped_steps,
            dropped_batches=self.dropped_batches,
            validated_step=self.validated_step,
            cursors=list(self.position.cursors),
            unreadable=list(self.position.unreadable),
        )

    def restore(self, step: int, state: RunState) -> None:
        """Take the counters of a checkpoint of that step."""
        self.step = step
        self.tokens_seen = state.tokens_seen
        self.skipped_steps = state.skipped_steps
        self.dropped_batches = state.dropped_batches
        self.validated_step = state.validated_step
        self.position.cursors = list(state.cursors)
        self.position.unreadable = list(state.unreadable)
        if state.samples_seen is None:
            self.position.samples_seen = step * self.position.config.global_batch_size
        else:
            self.position.samples_seen = state.samples_seen

    def restart_data(self) -> None:
        """Go back to the first sample, as for new data. The step stays."""
        self.position.samples_seen = 0
        self.position.unreadable = []
        self.dropped_batches = 0

    def _has_reached(self, step: int | None) -> bool:
        return step is not None and self.step >= step
