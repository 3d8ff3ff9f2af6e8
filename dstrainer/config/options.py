"""The options of a run. The docstrings here are the text of `dstrainer train --help`."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dstrainer.config.checks import problems
from dstrainer.errors import UserError

Precision = Literal["auto", "bf16", "fp16", "fp32"]
ScheduleName = Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial"]


@dataclass(kw_only=True)
class ParameterGroup:
    """Settings for the parameters whose names match a pattern.

    Args:
        pattern: A shell-style pattern for the whole name, such as `*.embed_tokens.*`, or for `network/name`.
        frozen: Do not train these parameters.
        lr_multiplier: Multiply their learning rate by this.
        no_decay: Apply no weight decay to them.
    """

    pattern: str
    frozen: bool = False
    lr_multiplier: float = 1.0
    no_decay: bool = False


@dataclass(kw_only=True)
class OptimizerConfig:
    """Optimizer. A value that is not given comes from the DeepSpeed file, or else is the one named here.

    Args:
        name: `adamw8bit` is the fused host kernel with offload and bitsandbytes without; `adamw` keeps 32-bit state;
            `came` needs ZeRO stage 0.
        lr: Peak learning rate; 2e-5.
        betas: Decay rates of the moments; [0.9, 0.999].
        eps: Added to Adam's denominator; 1e-8.
        weight_decay: Decoupled weight decay; 0.
        groups: Settings by parameter name, such as `[{pattern: "*norm*", no_decay: true}]`. Every match applies.
        lr_scaling: Multiply the learning rate by global_batch_size / lr_base_batch_size, or by its square root.
        lr_base_batch_size: The batch size that `lr` is meant for.
    """

    name: Literal["adamw8bit", "adamw", "came"] = "adamw8bit"
    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    groups: list[ParameterGroup] = field(default_factory=list)
    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    lr_base_batch_size: int = 1


@dataclass(kw_only=True)
class ScheduleConfig:
    """Learning-rate schedule. A `scheduler` block in the DeepSpeed file takes its place.

    Args:
        name: The shape after the warm-up; constant.
        warmup_steps: Steps over which the rate rises linearly to its peak; 0.
        min_ratio: The floor of the decay, as a share of the peak; 0.
        cycles: Number of decays of `cosine_with_restarts`.
        power: Exponent of `polynomial`.
    """

    name: ScheduleName | None = None
    warmup_steps: int | None = None
    min_ratio: float | None = None
    cycles: int = 2
    power: float = 2.0


@dataclass(kw_only=True)
class ClipGuardConfig:
    """A clipping threshold that starts high and decays to max_grad_norm, then clips outlier steps harder.

    Args:
        enabled: Use the guard.
        initial_ratio: The first step's threshold, as a multiple of max_grad_norm.
        decay_steps: Steps over which the threshold falls to max_grad_norm.
        outlier_ratio: After the decay, a norm above this multiple of max_grad_norm is an outlier.
    """

    enabled: bool = False
    initial_ratio: float = 5.0
    decay_steps: int = 1000
    outlier_ratio: float = 5.0


@dataclass(kw_only=True)
class ValidationConfig:
    """Validation, which runs at the end of training whenever the task has validation data.

    Args:
        at_start: Also validate before the first step.
        every: Also validate every this many steps; 0 is never.
        every_epochs: Also validate every this many epochs; 0 is never.
        max_samples: Use only the first so many samples.
        weights: `model` logs val_loss of the trained weights, `ema` of their average, `both` adds ema_val_loss.
    """

    at_start: bool = False
    every: int = 0
    every_epochs: int = 0
    max_samples: int | None = None
    weights: Literal["model", "ema", "both"] = "model"


@dataclass(kw_only=True)
class EmaConfig:
    """Exponential moving average of the master weights, in fp32 in host memory.

    Args:
        decay: The share of the average that each step keeps; 0 is off.
        every: Update every this many steps, with the decay raised to that power.
        warmup: Cap the decay at (1 + t) / (10 + t) after t steps, so that the initial weights fade early.
        placement: `rank0` keeps the whole average on rank 0; `sharded` keeps it with each shard and sends nothing.
    """

    decay: float = 0.0
    every: int = 1
    warmup: bool = True
    placement: Literal["rank0", "sharded"] = "rank0"


@dataclass(kw_only=True)
class NetworkConfig:
    """One trained network's own settings. What is not given is the run's.

    Args:
        optimizer: The optimizer's name.
        lr: Peak learning rate.
        betas: Decay rates of the moments.
        eps: Added to Adam's denominator.
        weight_decay: Decoupled weight decay.
        schedule: A schedule of its own, in whole. It counts the run's steps.
        max_grad_norm: Clip this network's gradient by its own norm; the others are clipped together.
        ema_decay: The decay of its average, which counts its own updates; 0 keeps none.
    """

    optimizer: Literal["adamw8bit", "adamw", "came"] | None = None
    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    schedule: ScheduleConfig | None = None
    max_grad_norm: float | None = None
    ema_decay: float | None = None


@dataclass(kw_only=True)
class CheckpointConfig:
    """Checkpoints.

    Args:
        enabled: When false, no weights are written at all: no checkpoint and no final model.
        every: Save every this many steps; 0 is only at the end.
        every_minutes: Also save when this many minutes have passed since the last save; 0 is never.
        keep: Keep this many of the newest checkpoints; 0 keeps all.
        keep_every: Also keep each checkpoint whose step is a multiple of this; 0 is none.
        keep_best: Also save and keep the checkpoint with the lowest validation loss.
        asynchronous: Write while the next step's forward and backward passes run.
        load_optimizer: When false, a resumed run starts with fresh optimizer state.
        fresh_unfrozen: Let parameters that the checkpoint had frozen start training, with fresh optimizer state.
        allow_changes: Resume although these parts of the task's identity have changed, such as `[data]`.
        mirror: Copy each checkpoint in the background to this folder or s3:// URL, and resume from it if need be.
        mirror_wait_minutes: How long a run that has ended waits for the mirror.
    """

    enabled: bool = True
    every: int = 500
    every_minutes: float = 0.0
    keep: int = 3
    keep_every: int = 0
    keep_best: bool = False
    asynchronous: bool = True
    load_optimizer: bool = True
    fresh_unfrozen: bool = False
    allow_changes: list[str] = field(default_factory=list)
    mirror: str | None = None
    mirror_wait_minutes: float = 30.0


@dataclass(kw_only=True)
class InitConfig:
    """How --init_from reads its weights. `network` and `rename` also apply to a resume from DeepSpeed's checkpoint.

    Args:
        weights: Take the trained weights or their average.
        network: The network that weights without network names go to; by default the only trained one.
        rename: Regular expressions and their replacements, applied in order to the stored tensor names.
        allow: The mismatches to tolerate. A missing or misshapen tensor keeps the value that the task gave it.
    """

    weights: Literal["model", "ema"] = "model"
    network: str | None = None
    rename: dict[str, str] = field(default_factory=dict)
    allow: list[Literal["missing", "unexpected", "misshapen"]] = field(default_factory=list)


@dataclass(kw_only=True)
class WandbConfig:
    """Weights & Biases, which needs the `wandb` extra.

    Args:
        project: Log to this project; off when not given.
        name: The run's display name; by default that of its folder.
    """

    project: str | None = None
    name: str | None = None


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
        deepspeed: A DeepSpeed JSON file, or a preset: zero0, zero1, zero2, zero2_offload, zero3, zero3_offload or
            zero3_offload_all.
        precision: `auto` follows the DeepSpeed file, or else takes bf16 where the hardware has it, fp16 on other GPUs
            and fp32 on other CPUs.
        gradient_checkpointing: Recompute activations in the backward pass instead of keeping them.
        recomputed_classes: Recompute the modules of these classes, such as `[Block]`, where a model has no switch.
        offload_activations: Keep the inputs of recomputed modules in host memory until the backward pass.
        lean_offload: With offload, sum the gradient on the host, in one buffer. The results are the same bit for bit.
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

    output_dir: str = "runs/default"
    max_steps: int | None = None
    max_epochs: int | None = None
    stop_at_step: int | None = None
    max_minutes: float | None = None
    seed: int = 0
    log_every: int = 1
    global_batch_size: int | None = None
    micro_batch_size: int | None = None
    loader_workers: int = 0
    ranks_loading_at_once: int = 2
    deepspeed: str = "zero2_offload"
    precision: Precision = "auto"
    gradient_checkpointing: bool = True
    recomputed_classes: list[str] = field(default_factory=list)
    offload_activations: bool = False
    lean_offload: bool = True
    max_grad_norm: float | None = None
    max_skipped_steps: int = 10
    max_unreadable: float = 0.05
    peer_timeout: float = 120.0
    tf32: bool = False
    compile: bool = False
    compile_backend: str = "inductor"
    resume: str = "auto"
    init_from: str | None = None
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
        if found := problems(self):
            raise UserError("\n".join(found))

    def of_network(self, name: str) -> "TrainConfig":
        """The run's options, with that network's own in their places."""
        if (own := self.networks.get(name)) is None:
            return self

        def overruled(group: Any, **values: Any) -> Any:
            return replace(group, **{key: value for key, value in values.items() if value is not None})

        adam = {"lr": own.lr, "betas": own.betas, "eps": own.eps, "weight_decay": own.weight_decay}
        return overruled(
            self,
            optimizer=overruled(self.optimizer, name=own.optimizer, **adam),
            schedule=own.schedule,
            max_grad_norm=own.max_grad_norm,
            ema=overruled(self.ema, decay=own.ema_decay),
        )
