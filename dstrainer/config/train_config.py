"""All options of a run, and the checks of their combinations. The docstring is the text of `dstrainer train --help`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from dstrainer.config.checks import (
    AT_LEAST_ONE,
    FRACTION,
    NOT_NEGATIVE,
    PATH,
    POSITIVE,
    empty_values,
    option,
    values_out_of_range,
)
from dstrainer.config.groups import (
    CheckpointConfig,
    ClipGuardConfig,
    EmaConfig,
    InitConfig,
    NetworkConfig,
    OptimizerConfig,
    ScheduleConfig,
    ValidationConfig,
    WandbConfig,
)
from dstrainer.errors import UserError

Precision = Literal["auto", "bf16", "fp16", "fp32"]


@dataclass(kw_only=True)
class TrainConfig:
    """Run.

    Args:
        output_dir: The run's folder.
        max_steps: Train for this many updates.
        max_epochs: Train for this many passes over the data; 1 when max_steps is not given either.
        stop_at_step: Save and leave after this step; the schedule still spans the whole run.
        max_minutes: Save and leave after the first step that ends later than this.
        seed: Seeds the initial weights, the sample order, augmentation and dropout.
        log_every: Log every this many steps.
        global_batch_size: Samples in one update, over all ranks; by default from the checkpoint or the DeepSpeed file,
            or else 8.
        micro_batch_size: Samples in one forward pass on one rank; by default from the DeepSpeed file, or else 1.
        loader_workers: Processes on each rank that prepare batches; with 0 the rank does it itself.
        ranks_loading_at_once: The most ranks of a node that read a whole model into host memory at the same time.
        deepspeed: A DeepSpeed JSON file, or a preset: zero0, zero1, zero2, zero2_offload, zero3, zero3_offload,
            zero3_offload_all or zero3_nvme.
        precision: `auto` follows the DeepSpeed file, or else takes bf16 where the hardware has it, fp16 on other GPUs
            and fp32 on other CPUs.
        gradient_checkpointing: Recompute activations in the backward pass instead of keeping them.
        recomputed_classes: Recompute the modules of these classes, such as `[Block]`, where a model has no switch.
        offload_activations: Keep the inputs of recomputed modules in host memory until the backward pass.
        lean_offload: With offload, sum the gradient on the host, in one buffer. The results are the same bit for bit.
        split_masters: In bf16 with lean offload, store only the 16 bits of a master that its weight lacks. On by
            default, except in a run that began before this option existed.
        overlap_update: With lean offload, update behind the next forward pass. The results are the same bit for bit.
        offload_dir: Keep the masters, the optimizer state and the EMA in a scratch file in this folder. With NVMe
            offload it defaults to the DeepSpeed file's nvme_path, or else to output_dir.
        host_state_budget: With state on disk, how much of it each rank keeps in memory all the same, such as 20GiB.
        max_grad_norm: Clip the gradient to this norm, 0 for no clipping; by default from the DeepSpeed file, or else 1.
        max_skipped_steps: Stop the job when this many steps in a row are skipped for being non-finite.
        max_unreadable: Stop the job when more than this share of the samples, rounded up, cannot be read.
        peer_timeout: End the job when a rank has given no sign of life for this many seconds.
        tf32: Allow TF32 in fp32 matrix products and convolutions on CUDA.
        compile: Compile each block of the task's networks with torch.compile.
        compile_backend: The backend for torch.compile.
        resume: `auto` continues from the newest whole checkpoint in output_dir; `never` refuses a folder that has been
            used; a path continues from that checkpoint, ours or DeepSpeed's.
        init_from: Start from these weights, unless there is a checkpoint to resume: a checkpoint, a model folder, a
            safetensors file or a .pt state dict.
        networks: Settings of single networks, such as `{critic: {lr: 1.0e-4, ema_decay: 0}}`.
    """

    output_dir: str = option("runs/default", PATH)
    max_steps: int | None = option(None, AT_LEAST_ONE)
    max_epochs: int | None = option(None, AT_LEAST_ONE)
    stop_at_step: int | None = option(None, AT_LEAST_ONE)
    max_minutes: float | None = option(None, POSITIVE)
    seed: int = option(0, NOT_NEGATIVE)
    log_every: int = option(1, AT_LEAST_ONE)
    global_batch_size: int | None = option(None, AT_LEAST_ONE)
    micro_batch_size: int | None = option(None, AT_LEAST_ONE)
    loader_workers: int = option(0, NOT_NEGATIVE)
    ranks_loading_at_once: int = option(2, AT_LEAST_ONE)
    deepspeed: str = option("zero2_offload", PATH)
    precision: Precision = "auto"
    gradient_checkpointing: bool = True
    recomputed_classes: list[str] = field(default_factory=list)
    offload_activations: bool = False
    lean_offload: bool = True
    split_masters: bool | None = None
    overlap_update: bool = True
    offload_dir: str | None = option(None, PATH)
    host_state_budget: str | None = None
    max_grad_norm: float | None = option(None, NOT_NEGATIVE)
    max_skipped_steps: int = option(10, AT_LEAST_ONE)
    max_unreadable: float = option(0.05, FRACTION)
    peer_timeout: float = option(120.0, POSITIVE)
    tf32: bool = False
    compile: bool = False
    compile_backend: str = "inductor"
    resume: str = option("auto", PATH)
    init_from: str | None = option(None, PATH)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    networks: dict[str, NetworkConfig] = field(default_factory=dict)
    clip_guard: ClipGuardConfig = field(default_factory=ClipGuardConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    init: InitConfig = field(default_factory=InitConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    def check(self) -> None:
        """Raise one UserError that lists every value out of range."""
        problems = list(empty_values(self))
        if not problems:
            problems = [*_range_problems(self), *_network_problems(self), *_combination_problems(self)]
        if problems:
            raise UserError("\n".join(problems))

    @property
    def has_ema(self) -> bool:
        return bool(self.ema.decay or any(own and own.ema_decay for own in self.networks.values()))

    def of_network(self, name: str) -> Self:
        """The run's options, with that network's own in their places."""
        own = self.networks.get(name)
        if own is None:
            return self
        optimizer = _overruled(
            self.optimizer, name=own.optimizer, lr=own.lr, betas=own.betas, eps=own.eps, weight_decay=own.weight_decay
        )
        ema = _overruled(self.ema, decay=own.ema_decay)
        return _overruled(self, optimizer=optimizer, schedule=own.schedule, max_grad_norm=own.max_grad_norm, ema=ema)


def _overruled(group: Any, **values: Any) -> Any:
    """A copy of the dataclass with those of the values that are not None."""
    given = {name: value for name, value in values.items() if value is not None}
    return replace(group, **given)


def _range_problems(config: TrainConfig) -> Iterator[str]:
    yield from values_out_of_range(config)
    for group in config.optimizer.groups:
        if not NOT_NEGATIVE.allows(group.lr_multiplier):
            yield f"--optimizer.groups: the lr_multiplier of {group.pattern!r} must be 0 or more."


def _network_problems(config: TrainConfig) -> Iterator[str]:
    """A network's own values have the ranges of the run's options that they overrule."""
    problems_of_run = set(_range_problems(config))
    for name, own in config.networks.items():
        if own is None or (own.schedule and any(empty_values(own.schedule))):
            yield f"--networks.{name} has an empty value. Give it one, or leave it out."
            continue
        for problem in _range_problems(config.of_network(name)):
            if problem not in problems_of_run:
                respelt = problem.removeprefix("--").removeprefix("optimizer.").replace("ema.", "ema_", 1)
                yield f"--networks.{name}.{respelt}"


def _combination_problems(config: TrainConfig) -> Iterator[str]:
    for name in ("recomputed_classes", "offload_activations"):
        if getattr(config, name) and not config.gradient_checkpointing:
            yield f"--{name} needs --gradient_checkpointing true."
    if config.validation.weights != "model" and not config.has_ema:
        yield f"--validation.weights {config.validation.weights} needs EMA weights: set --ema.decay."
    if config.clip_guard.enabled and config.max_grad_norm == 0:
        yield "--clip_guard.enabled needs a threshold: set --max_grad_norm above 0."
    if config.checkpoint.mirror and not config.checkpoint.enabled:
        yield "--checkpoint.mirror has nothing to copy: --checkpoint.enabled is false."
    if config.checkpoint.keep_best and not (config.validation.every or config.validation.every_epochs):
        yield "--checkpoint.keep_best needs validation losses: set --validation.every or --validation.every_epochs."
