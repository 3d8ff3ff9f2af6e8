"""A run's complete settings: its options and its DeepSpeed config, which agree with each other."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from dstrainer.config.resolved import ResolvedConfig
from dstrainer.update.options import UpdateOptions
from dstrainer.utils.sizes import parse_size
from dstrainer.zero import gather_limits
from dstrainer.zero.accelerator import DTYPES
from dstrainer.zero.config.read import Json, lookup
from dstrainer.zero.config.validate import ZERO

# "auto" in these keys means a multiple of a power of the hidden size, as it does to transformers.
SIZES_BY_HIDDEN_SIZE = {
    "reduce_bucket_size": (1.0, 2),
    "stage3_prefetch_bucket_size": (0.9, 2),
    "stage3_param_persistence_threshold": (10.0, 1),
}
# A trained parameter's master, 16-bit gradient and 8-bit moments.
_STATE_BYTES = 8


@dataclass(frozen=True)
class ModelSize:
    """The figures of a model from which the "auto" sizes follow."""

    hidden_size: int
    # The parameters of the largest layer that is recomputed; 0 if none is.
    recomputed_layer: int
    trained_parameters: int


@dataclass
class Settings:
    """What `resolve_settings` makes. After `fit_to_model`, nothing in it is left to "auto"."""

    config: ResolvedConfig
    deepspeed: Json
    # Micro-batches in one step, on each rank.
    accumulation: int
    # The file's gradient_accumulation_steps, if it gives a number.
    stated_accumulation: int | None
    # The keys of the ZeRO block that `fit_to_model` sets.
    sized_by_model: list[str]
    # For a run that began when bf16 weights were rounded as torch does, which split masters cannot.
    keeps_ties_to_even: bool = False

    @property
    def global_batch_size(self) -> int:
        return self.config.global_batch_size

    @property
    def micro_batch_size(self) -> int:
        return self.config.micro_batch_size

    @property
    def stage(self) -> int:
        return int(lookup(self.deepspeed, f"{ZERO}.stage"))

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.precision]

    def offloads(self, what: str) -> bool:
        """Whether "optimizer" or "param" is offloaded to the host, or further to a disk."""
        return bool(lookup(self.deepspeed, f"{ZERO}.offload_{what}.device") in ("cpu", "nvme"))

    def pins(self, what: str) -> bool:
        """Whether "optimizer" or "param" is offloaded to pinned memory."""
        return self.offloads(what) and bool(getattr(self.parsed_zero_block(), f"offload_{what}").pin_memory)

    def parsed_zero_block(self) -> Any:
        """The ZeRO block as DeepSpeed reads it, with its defaults."""
        return DeepSpeedZeroConfig(**self.deepspeed[ZERO])

    @property
    def lean_obstacle(self) -> str | None:
        """Why this run does not use lean offload; None if it does."""
        if not self.config.lean_offload:
            return "--lean_offload is false"
        if not self.offloads("optimizer"):
            return "the optimizer is not offloaded"
        if not self._gradient_has_own_dtype:
            return "the config asks for accumulation in another dtype"
        return None

    @property
    def is_lean(self) -> bool:
        """Whether `patches/lean_offload.py` takes the gradient from DeepSpeed."""
        return self.lean_obstacle is None

    @property
    def rounds_ties_away(self) -> bool:
        """Whether weights are rounded as split masters need it. Whole ones follow, to give the same results."""
        return self.config.precision == "bf16" and self.offloads("optimizer") and not self.keeps_ties_to_even

    @property
    def split_obstacle(self) -> str | None:
        """Why this run keeps whole masters; None if it splits them."""
        if self.config.split_masters is False:
            return "--split_masters is false"
        if self.config.precision != "bf16":
            return "only a bf16 weight is half of its master"
        if self.keeps_ties_to_even:
            return "the run began with whole ones. --split_masters true saves 2 bytes, and rounds ties another way"
        return self.lean_obstacle

    def overlap_obstacle(self, world_size: int) -> str | None:
        """Why the update blocks; None if it runs behind the next forward pass."""
        if not self.config.overlap_update:
            return "--overlap_update is false"
        if self.stage < 3 and world_size > 1:
            return "several ranks need ZeRO-3 for it"
        if self.stage < 3 and self.config.compile:
            return "--compile needs ZeRO-3 for it"
        return self.lean_obstacle

    @property
    def spill_dir(self) -> Path | None:
        """The folder for state on disk, if there is any."""
        block = self.deepspeed[ZERO].get("offload_optimizer") or {}
        if self.config.offload_dir is None and block.get("device") != "nvme":
            return None
        return Path(self.config.offload_dir or block.get("nvme_path") or self.config.output_dir).expanduser().absolute()

    def update_options(self, world_size: int) -> UpdateOptions:
        return UpdateOptions(
            offloaded=self.offloads("optimizer"),
            streams=self.is_lean,
            splits_masters=self.split_obstacle is None,
            overlaps=self.overlap_obstacle(world_size) is None,
            spill_dir=self.spill_dir,
            host_budget=parse_size("host_state_budget", self.config.host_state_budget) or 0,
        )

    @property
    def accumulates_in_own_dtype(self) -> bool:
        """Whether a step sums several micro-batches' gradients, in the training precision."""
        return self.accumulation > 1 and self._gradient_has_own_dtype

    @property
    def _gradient_has_own_dtype(self) -> bool:
        return lookup(self.deepspeed, "data_types.grad_accum_dtype") in (None, self.config.precision)

    def fit_to_model(self, model: ModelSize, world_size: int, free_device_bytes: int | None) -> None:
        """Set the sizes that depend on the model.

        `free_device_bytes` is what the weights leave on the fullest device; None if that is not limited.
        """
        if free_device_bytes is not None and not self.offloads("optimizer"):
            state_bytes = _STATE_BYTES * model.trained_parameters // world_size
            free_device_bytes = max(0, free_device_bytes - state_bytes)
        limits = gather_limits.choose_limits(model.recomputed_layer, self.dtype.itemsize, free_device_bytes)
        for key in self.sized_by_model:
            if key in limits:
                self.deepspeed[ZERO][f"stage3_{key}"] = limits[key]
            else:
                factor, power = SIZES_BY_HIDDEN_SIZE[key]
                self.deepspeed[ZERO][key] = max(1, int(factor * model.hidden_size**power))

    def engine_config(self, world_size: int | None = None) -> Json:
        """The config that DeepSpeed is given. It leaves out the optimizer, clipping and schedule, which are ours."""
        config = copy.deepcopy(self.deepspeed)
        config.pop("optimizer", None)
        config.pop("scheduler", None)
        config["gradient_clipping"] = 0.0
        config["zero_allow_untested_optimizer"] = True
        config["zero_force_ds_cpu_optimizer"] = False
        # DeepSpeed derives the padded global batch from the micro-batch and the accumulation.
        del config["train_batch_size"]
        # DeepSpeed would wait for the device around each micro-batch, to time a figure that our own log has.
        config.setdefault("timers", {"throughput": {"enabled": False}})
        if self.config.precision != "fp16":
            # DeepSpeed would round each batch to fp16 all the same.
            config["fp16"].pop("auto_cast", None)

        zero = config[ZERO]
        if self.offloads("optimizer"):
            # DeepSpeed's swapper cannot hold 8-bit state, so the disk is ours.
            zero["offload_optimizer"]["device"] = "cpu"
        # We pin what crosses the bus. DeepSpeed would pin the masters too, and each weight twice.
        if self.offloads("param"):
            zero["offload_param"]["pin_memory"] = False
        if self.is_lean:
            zero["offload_optimizer"]["pin_memory"] = False
        if self.is_lean and world_size == 1:
            # A lone rank reduces nothing, so it needs no bucket, and no wait for one.
            zero["reduce_bucket_size"] = 1
            zero["overlap_comm"] = self.stage == 3 and self.parsed_zero_block().overlap_comm
            if self.stage == 3 and not self.offloads("param"):
                # Its gathers move nothing either, so running further ahead would only wait for the update sooner.
                zero.pop(gather_limits.LIVE, None)
                zero[f"stage3_{gather_limits.LIVE}"] = self.parsed_zero_block().prefetch_bucket_size
        return config
