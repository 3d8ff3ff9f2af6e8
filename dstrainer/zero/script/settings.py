"""A script's DeepSpeed config as `Settings`. Keys that lean offload does not touch stay DeepSpeed's business."""

import copy
import os
from dataclasses import dataclass
from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig

from dstrainer.config import OptimizerConfig, TrainConfig
from dstrainer.config.resolved import ResolvedConfig, ResolvedOptimizerConfig, resolve_as
from dstrainer.errors import UserError
from dstrainer.zero.config.read import Json, assign, lookup, read_config
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.config.validate import ZERO, translate_legacy_keys, unsupported_keys

# Our own block in the config, which DeepSpeed passes over.
OWN_BLOCK = "dstrainer"
_OPTIMIZERS = ("adamw8bit", "adamw")
_NAME = "the DeepSpeed config"


@dataclass
class ScriptSettings(Settings):
    def engine_config(self, world_size: int | None = None) -> Json:
        config = super().engine_config(world_size)
        # Lean offload's step never clips, so the engine can keep the threshold where scripts read and set it.
        config["gradient_clipping"] = self.config.max_grad_norm
        config["timers"] = self.deepspeed.get("timers", {})
        return config


def given_config(args: Any, config: Any) -> Json:
    """A copy of the config, from any of the places in which `deepspeed.initialize` takes it."""
    sources = [config, getattr(args, "deepspeed_config", None), getattr(args, "deepscale_config", None)]
    given = [source for source in sources if source is not None]
    if len(given) != 1:
        raise UserError(
            f"Give one DeepSpeed config, as `config` or as `args.deepspeed_config`; there are {len(given)}."
        )
    (source,) = given
    return copy.deepcopy(source if isinstance(source, dict) else read_config(os.fspath(source)))


def script_settings(config: Json) -> ScriptSettings:
    """Turn optimizer offload on in `config`, and resolve it. The process group must have started."""
    translate_legacy_keys(config, _NAME)
    _refuse_unsupported(config)
    zero = config[ZERO]
    zero["offload_optimizer"] = (zero.get("offload_optimizer") or {}) | {"device": "cpu"}
    parsed = DeepSpeedConfig(copy.deepcopy(config))
    enabled = {"bf16": parsed.bfloat16_config.enabled, "fp16": parsed.float16_config.enabled}
    for name, is_enabled in enabled.items():
        assign(config, f"{name}.enabled", is_enabled)
    config["train_batch_size"] = parsed.train_batch_size
    config["train_micro_batch_size_per_gpu"] = parsed.train_micro_batch_size_per_gpu
    config["gradient_accumulation_steps"] = parsed.gradient_accumulation_steps

    # The script's optimizer overrules these at each step.
    rates = {"lr": 0.0, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    options = resolve_as(
        ResolvedConfig,
        # DeepSpeed saves whole masters, and a script may read the weights at any time.
        TrainConfig(deepspeed=_NAME, split_masters=False, overlap_update=False),
        global_batch_size=parsed.train_batch_size,
        micro_batch_size=parsed.train_micro_batch_size_per_gpu,
        precision=next((name for name in enabled if enabled[name]), "fp32"),
        max_grad_norm=parsed.gradient_clipping,
        optimizer=resolve_as(ResolvedOptimizerConfig, OptimizerConfig(), name=_optimizer_name(config), **rates),
    )
    settings = ScriptSettings(options, config, parsed.gradient_accumulation_steps, None, [], keeps_ties_to_even=True)
    if not settings.is_lean:
        raise UserError(
            f"Lean offload sums gradients in the training precision, {options.precision}. Remove "
            f"data_types.grad_accum_dtype from {_NAME}."
        )
    return settings


def _refuse_unsupported(config: Json) -> None:
    if lookup(config, f"{ZERO}.stage") not in (1, 2, 3):
        raise UserError(f'Lean offload needs ZeRO. Put "{ZERO}": {{"stage": 2}} into {_NAME}, or stage 1 or 3.')
    for block in ("offload_optimizer", "offload_param"):
        if lookup(config, f"{ZERO}.{block}.device") == "nvme":
            raise UserError(
                f'Under a script of your own, state stays in memory: set {ZERO}.{block}.device to "cpu". '
                "`dstrainer train` can keep the optimizer's state on a drive."
            )
    paths = list(unsupported_keys(config))
    if lookup(config, "checkpoint.load_universal"):
        paths.append("checkpoint.load_universal")
    if paths:
        values = ", ".join(f"{path} = {lookup(config, path)!r}" for path in paths)
        raise UserError(f"Lean offload does not work with {values}. Remove that from {_NAME}, or do without dstrainer.")


def _optimizer_name(config: Json) -> str:
    block = config.get(OWN_BLOCK, {})
    if block not in [{}, *({"optimizer": name} for name in _OPTIMIZERS)]:
        raise UserError(
            f'"{OWN_BLOCK}" in {_NAME} is {block!r}. Write {{"optimizer": "adamw"}} for 32-bit state, or '
            '{"optimizer": "adamw8bit"}, which is the default.'
        )
    return str(block.get("optimizer", _OPTIMIZERS[0]))
