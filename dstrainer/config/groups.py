"""The groups of a run's options, such as `--optimizer.*`. The docstrings are the text of `--help`."""

from dataclasses import dataclass, field
from typing import Literal

from dstrainer.config.checks import AT_LEAST_ONE, DECAY, FRACTION, NOT_NEGATIVE, PATH, POSITIVE, TWO_DECAYS, option

OptimizerName = Literal["adamw8bit", "adamw", "came"]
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

    name: OptimizerName = "adamw8bit"
    lr: float | None = option(None, NOT_NEGATIVE)
    betas: tuple[float, float] | None = option(None, TWO_DECAYS)
    eps: float | None = option(None, POSITIVE)
    weight_decay: float | None = option(None, NOT_NEGATIVE)
    groups: list[ParameterGroup] = field(default_factory=list)
    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    lr_base_batch_size: int = option(1, AT_LEAST_ONE)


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
    warmup_steps: int | None = option(None, NOT_NEGATIVE)
    min_ratio: float | None = option(None, FRACTION)
    cycles: int = option(2, AT_LEAST_ONE)
    power: float = option(2.0, POSITIVE)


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
    initial_ratio: float = option(5.0, AT_LEAST_ONE)
    decay_steps: int = option(1000, NOT_NEGATIVE)
    outlier_ratio: float = option(5.0, AT_LEAST_ONE)


@dataclass(kw_only=True)
class ValidationConfig:
    """Validation, which runs at the end of training whenever the task has validation data.

    Args:
        at_start: Also validate before the first step.
        every: Also validate every this many steps; 0 is never.
        every_epochs: Also validate every this many epochs; 0 is never.
        max_samples: Use only the first so many samples.
        weights: `model` logs val_loss of the trained weights, `ema` of the EMA weights, `both` adds ema_val_loss.
    """

    at_start: bool = False
    every: int = option(0, NOT_NEGATIVE)
    every_epochs: int = option(0, NOT_NEGATIVE)
    max_samples: int | None = option(None, AT_LEAST_ONE)
    weights: Literal["model", "ema", "both"] = "model"


@dataclass(kw_only=True)
class EmaConfig:
    """Exponential moving average of the master weights, in fp32 in host memory.

    Args:
        decay: The share of the EMA weights that each step keeps; 0 is off.
        every: Update every this many steps, with the decay raised to that power.
        warmup: Cap the decay at (1 + t) / (10 + t) after t steps, so that the initial weights fade early.
        placement: `rank0` keeps all EMA weights on rank 0; `sharded` keeps each with its shard and sends nothing.
    """

    decay: float = option(0.0, DECAY)
    every: int = option(1, AT_LEAST_ONE)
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
        ema_decay: The decay of its EMA, which counts its own updates; 0 keeps none.
    """

    optimizer: OptimizerName | None = None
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
    every: int = option(500, NOT_NEGATIVE)
    every_minutes: float = option(0.0, NOT_NEGATIVE)
    keep: int = option(3, NOT_NEGATIVE)
    keep_every: int = option(0, NOT_NEGATIVE)
    keep_best: bool = False
    asynchronous: bool = True
    load_optimizer: bool = True
    fresh_unfrozen: bool = False
    allow_changes: list[str] = field(default_factory=list)
    mirror: str | None = option(None, PATH)
    mirror_wait_minutes: float = option(30.0, NOT_NEGATIVE)


@dataclass(kw_only=True)
class InitConfig:
    """How --init_from reads its weights. `network` and `rename` also apply to a resume from DeepSpeed's checkpoint.

    Args:
        weights: Take the trained weights or the EMA weights.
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
