"""What a checkpoint records of its run, apart from tensors."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

# Left out of index.json while they are empty.
_OPTIONAL = ("run_id", "origin", "frozen_digest", "optimizer", "other_groups", "unsaved_tensors", "ties_to_even")


@dataclass(kw_only=True)
class RunState:
    """Each field is an entry of `run_state` in index.json. A format that lacks an entry leaves the default."""

    step: int = 0
    samples_seen: int | None = None
    # In the steps that were applied. None if they were not counted from the start.
    tokens_seen: int | None = None
    # Steps that changed nothing, and those among them whose batch was not tried again.
    skipped_steps: int = 0
    dropped_batches: int = 0
    validated_step: int | None = None
    # For data in buckets, the samples that this epoch has taken from each.
    cursors: list[int] = field(default_factory=list)
    # The indices of the samples that could not be read.
    unreadable: list[int] = field(default_factory=list)

    global_batch_size: int | None = None
    # The DeepSpeed file's gradient_accumulation_steps, if it gave a number.
    stated_accumulation: int | None = None
    # The attributes of DeepSpeed's loss scaler.
    loss_scaler: dict[str, Any] = field(default_factory=dict)
    # The EMA's `steps` and `steps_since_update`, and under `networks` the same for each network.
    ema: dict[str, Any] | None = None
    # Each callback's state, by its class name.
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)

    # The task's identity, the resolved options and the resolved DeepSpeed config. Only our own checkpoints have them.
    identity: dict[str, Any] | None = None
    config: dict[str, Any] | None = None
    deepspeed_config: dict[str, Any] = field(default_factory=dict)
    # Tells a mirrored run's checkpoints from another run's.
    run_id: str | None = None
    # The checkpoint that --resume named when the run began.
    origin: str | None = None
    # A digest of the frozen weights as the ranks held them.
    frozen_digest: str | None = None
    # Set by a run that began before --split_masters, and goes on rounding its bf16 weights as it did.
    ties_to_even: bool = False

    # From a plain DeepSpeed run: the lr, betas, eps and weight_decay of its first group, and of the groups that differ.
    optimizer: dict[str, Any] = field(default_factory=dict)
    other_groups: list[dict[str, Any]] = field(default_factory=list)
    # From a plain DeepSpeed run: the model's tensors whose values are in none of its files.
    unsaved_tensors: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, entries: Mapping[str, Any]) -> Self:
        """Entries that a later release has added are passed over."""
        known = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in entries.items() if name in known})

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value or name not in _OPTIONAL}
