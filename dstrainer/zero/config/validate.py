"""Which keys a DeepSpeed config may have. DeepSpeed itself ignores a misspelt one, and then trains at stage 0."""

import difflib
import logging
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from deepspeed.compile.config import CompileConfig
from deepspeed.monitor.config import CometConfig, CSVConfig, TensorBoardConfig, WandbConfig
from deepspeed.runtime.config import _REMOVED_TOP_LEVEL_CONFIG_KEYS, _REMOVED_ZERO_CONFIG_KEYS
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig

from dstrainer.errors import UserError
from dstrainer.zero.config.read import Json, assign, lookup, remove

logger = logging.getLogger(__name__)

ZERO = "zero_optimization"


def _fields(model: Any) -> list[str]:
    """The keys that one of DeepSpeed's pydantic models takes, with their aliases."""
    keys = []
    for key, field in model.model_fields.items():
        keys.append(key)
        if field.alias:
            keys.append(field.alias)
    return keys


def _words(text: str) -> list[str]:
    return text.split()


# The valid keys of each block that is checked. DeepSpeed checks the insides of the others.
KNOWN_KEYS = {
    "": _words(
        "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping optimizer "
        "scheduler fp16 bf16 zero_optimization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer data_types "
        "communication_data_type seq_parallel_communication_data_type prescale_gradients gradient_predivide_factor "
        "gradient_allreduce_op disable_allgather steps_per_print wall_clock_breakdown memory_breakdown dump_state "
        "log_level timers flops_profiler comms_logger tensorboard wandb comet csv_monitor aio compile vocabulary_size "
        "deterministic_mode disable_python_gc managed_gradient_accumulation torch_autocast autotuning hybrid_engine "
        "data_efficiency pipeline tensor_parallel expert_parallel sequence_parallel_size data_parallel_size "
        "quantization weight_quantization use_data_before_expert_parallelism"
    ),
    ZERO: _fields(DeepSpeedZeroConfig),
    f"{ZERO}.offload_optimizer": _fields(DeepSpeedZeroOffloadOptimizerConfig),
    f"{ZERO}.offload_param": _fields(DeepSpeedZeroOffloadParamConfig),
    "fp16": _fields(DeepSpeedFP16Config),
    "bf16": _fields(DeepSpeedBF16Config),
    "compile": _fields(CompileConfig),
    "tensorboard": _fields(TensorBoardConfig),
    "wandb": _fields(WandbConfig),
    "comet": _fields(CometConfig),
    "csv_monitor": _fields(CSVConfig),
    "data_types": _words("grad_accum_dtype param_dtype buffer_dtype keep_in_fp32_modules"),
    "optimizer": _words("type params legacy_fusion"),
    "optimizer.params": _words(
        "lr betas eps weight_decay adam_w_mode adamw_mode torch_adam bias_correction amsgrad fused "
        "fp32_optimizer_states"
    ),
    "scheduler": _words("type params"),
}

_GONE = "DeepSpeed no longer reads it"
_OWN_CHECKPOINTS = "dstrainer writes its own checkpoints and a whole final model"
_NEEDS_NORM = "dstrainer always checks the gradient, so that it can skip a non-finite step"
# Keys that are dropped with a warning, each with the reason.
WITHOUT_EFFECT = {
    **dict.fromkeys(_REMOVED_TOP_LEVEL_CONFIG_KEYS, "DeepSpeed has removed this feature"),
    **{f"{ZERO}.{key}": "DeepSpeed has removed this feature" for key in _REMOVED_ZERO_CONFIG_KEYS},
    **{f"bf16.{key}": "bf16 needs no loss scale" for key in _fields(DeepSpeedFP16Config) if "scale" in key},
    "bf16.hysteresis": "bf16 needs no loss scale",
    "bf16.auto_cast": _GONE,
    "fp16.opt_level": _GONE,
    "fp16.fp16_opt_level": _GONE,
    "dstrainer": "that block is for dstrainer.integrations; here, use --optimizer.name",
    "fp32_allreduce": 'use "communication_data_type": "fp32"',
    "cuda_visible_devices": "choose devices with the launcher's --include",
    "compile.disable": "use --compile",
    "compile.enabled": "use --compile",
    "compile.backend": "use --compile and --compile_backend",
    "activation_checkpointing": "use --gradient_checkpointing",
    "optimizer.params.max_grad_norm": 'use "gradient_clipping"',
    "dataloader_drop_last": "dstrainer trains on every sample",
    "checkpoint": _OWN_CHECKPOINTS,
    "datastates_ckpt": _OWN_CHECKPOINTS,
    f"{ZERO}.stage3_gather_16bit_weights_on_model_save": _OWN_CHECKPOINTS,
    f"{ZERO}.stage3_gather_fp16_weights_on_model_save": _OWN_CHECKPOINTS,
    f"{ZERO}.compute_grad_norm": _NEEDS_NORM,
    "bf16.check_grad_overflow": _NEEDS_NORM,
    f"{ZERO}.ignore_unused_parameters": "a parameter that a step does not use always gets a zero gradient",
    f"{ZERO}.grad_hooks": _GONE,
    f"{ZERO}.legacy_stage1": _GONE,
}

_DATA_PARALLEL = "dstrainer is data-parallel only"
_OWN_UPDATE = "it replaces the optimizer step, which is dstrainer's"
_FP32_MASTERS = "dstrainer keeps master weights in fp32"
# For each key: a test of whether its value is refused, and the reason.
_UNSUPPORTED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "pipeline": (bool, _DATA_PARALLEL),
    "expert_parallel": (bool, _DATA_PARALLEL),
    "tensor_parallel.autotp_size": (lambda size: size not in (0, 1), _DATA_PARALLEL),
    "sequence_parallel_size": (lambda size: size != 1, _DATA_PARALLEL),
    "hybrid_engine.enabled": (bool, "it is made for RLHF generation"),
    "autotuning.enabled": (bool, "it needs DeepSpeed's own training scripts"),
    "data_efficiency.enabled": (bool, "dstrainer orders the data itself"),
    "torch_autocast.enabled": (bool, "use --precision"),
    "quantization": (bool, _FP32_MASTERS),
    "weight_quantization": (bool, _FP32_MASTERS),
    "comet.enabled": (lambda on: on and not find_spec("comet_ml"), "comet_ml is not installed"),
    "wandb.enabled": (lambda on: on and not find_spec("wandb"), "wandb is not installed"),
    "compile.autoep_non_moe": (bool, _DATA_PARALLEL),
    "compile.deepcompile": (bool, "use --compile"),
    "managed_gradient_accumulation": (lambda managed: not managed, "dstrainer drives the accumulation"),
    "gradient_allreduce_op": (lambda op: op == "sum", "dstrainer weights the loss for a mean"),
    "fp16.fp16_master_weights_and_grads": (bool, _FP32_MASTERS),
    "bf16.bf16_master_weights_and_grads": (bool, _FP32_MASTERS),
    "bf16.bf16_optimizer_states": (bool, "use --optimizer.name adamw8bit"),
    f"{ZERO}.zenflow": (lambda block: True, _OWN_UPDATE),
    f"{ZERO}.reflow": (lambda block: True, _OWN_UPDATE),
    f"{ZERO}.zero_quantized_nontrainable_weights": (bool, "checkpoints would hold the rounded weights"),
    f"{ZERO}.offload_optimizer.super_offload": (bool, _OWN_UPDATE),
    f"{ZERO}.offload_optimizer.ratio": (lambda ratio: ratio != 1, "offload all of the optimizer or none"),
    f"{ZERO}.offload_param.device": (
        lambda device: device == "nvme",
        'weights stay in memory. Use "cpu" here, and "nvme" in offload_optimizer, which holds the larger part',
    ),
    "optimizer.params.amsgrad": (bool, "the optimizers have no AMSGrad"),
    "optimizer.params.bias_correction": (lambda corrects: not corrects, "the optimizers always correct the bias"),
}

_NEED_A_GPU = ("deterministic_mode", f"{ZERO}.zero_quantized_weights", f"{ZERO}.zero_quantized_gradients")
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
# DeepSpeed checks the types within most blocks, but none at the top level.
# Each entry has a requirement in words, its test, and the keys that it applies to.
_TOP_LEVEL_TYPES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "true or false",
        lambda value: value in (True, False),
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients disable_allgather dump_state "
        "wall_clock_breakdown memory_breakdown deterministic_mode disable_python_gc managed_gradient_accumulation "
        "use_data_before_expert_parallelism",
    ),
    (
        "a number above 0",
        lambda value: type(value) in (int, float) and value > 0,
        "steps_per_print gradient_predivide_factor vocabulary_size sequence_parallel_size data_parallel_size",
    ),
    (
        "fp16, bf16 or fp32",
        lambda value: str(value).lower() in ("fp16", "bf16", "fp32"),
        "communication_data_type seq_parallel_communication_data_type",
    ),
    ("mean", lambda value: isinstance(value, str), "gradient_allreduce_op"),
    (f"one of {', '.join(_LOG_LEVELS)}", lambda value: str(value).lower() in _LOG_LEVELS, "log_level"),
    (
        "a block in braces",
        lambda value: isinstance(value, dict),
        "timers flops_profiler comms_logger aio torch_autocast autotuning hybrid_engine data_efficiency pipeline "
        "tensor_parallel expert_parallel quantization weight_quantization",
    ),
]


def check_keys(config: Json, name: str) -> None:
    """Translate legacy keys and drop those without effect, in place; refuse unknown and unsupported ones."""
    translate_legacy_keys(config, name)
    for path, reason in WITHOUT_EFFECT.items():
        if remove(config, path) is not None:
            logger.warning("%s: %s has no effect and is ignored: %s.", name, path, reason)
    problems = [*_unknown_keys(config), *_wrong_types(config), *_unsupported_settings(config)]
    if problems:
        raise UserError(f"{name}:\n" + "\n".join(f"  {problem}" for problem in problems))


def refuse_gpu_keys(config: Json, name: str) -> None:
    """Raise if the config turns on a feature that works only on a GPU."""
    for path in _NEED_A_GPU:
        if lookup(config, path):
            raise UserError(f"{name}: {path} needs DeepSpeed's CUDA code, and this run is on the CPU. Remove it.")


def translate_legacy_keys(config: Json, name: str) -> None:
    """Rewrite the spellings of older DeepSpeed releases as today's, in place."""

    def move(old: str, new: str, value: Any) -> None:
        parent = lookup(config, new.rpartition(".")[0]) if "." in new else config
        if not isinstance(parent, dict | None) or lookup(config, new) not in (None, value):
            raise UserError(f"{name}: the legacy key {old} disagrees with {new}. Remove {old}.")
        assign(config, new, value)

    if isinstance(config.get(ZERO), bool):
        config[ZERO] = {"stage": int(config[ZERO])}
    # transformers writes infinity for never, which is DeepSpeed's default.
    if str(config.get("steps_per_print")).lower() in ("inf", "infinity"):
        del config["steps_per_print"]
    if "bfloat16" in config:
        move("bfloat16", "bf16", config.pop("bfloat16"))
    pinned = remove(config, f"{ZERO}.cpu_offload_use_pin_memory")
    for old, block in (("cpu_offload", "optimizer"), ("cpu_offload_param", "param"), ("cpu_offload_params", "param")):
        offload = remove(config, f"{ZERO}.{old}")
        if not offload:
            continue
        device = "auto" if offload == "auto" else "cpu"
        move(f"{ZERO}.{old}", f"{ZERO}.offload_{block}.device", device)
        if pinned is not None:
            config[ZERO][f"offload_{block}"].setdefault("pin_memory", pinned)


def _unknown_keys(config: Json) -> Iterator[str]:
    for path, known in KNOWN_KEYS.items():
        block = lookup(config, path) if path else config
        if block in (None, "auto"):
            continue
        # Another optimizer's parameters would only bury the message about its type.
        if path == "optimizer.params" and not is_adam_block(config):
            continue
        if not isinstance(block, dict):
            yield f"{path} is {block!r}; it must be a block in braces."
            continue
        for key in block:
            if key not in known:
                full_path = f"{path}.{key}".lstrip(".")
                yield f"unknown key {full_path}. {_suggestion(key, known)}"


def _wrong_types(config: Json) -> Iterator[str]:
    for requirement, holds, keys in _TOP_LEVEL_TYPES:
        for key in keys.split():
            value = config.get(key)
            if value not in (None, "auto") and not holds(value):
                yield f"{key} is {value!r}; it must be {requirement}."


def _suggestion(key: str, siblings: list[str]) -> str:
    """Name the block in which an unknown key is valid, or else the nearest valid key of its own block."""
    looks_misspelt = bool(difflib.get_close_matches(key, siblings, n=1, cutoff=0.8))
    if not looks_misspelt:
        for path, known in KNOWN_KEYS.items():
            if key in known:
                return f"It belongs in {path}." if path else "It belongs at the top level."
    nearest = difflib.get_close_matches(key.lower(), siblings, n=1, cutoff=0)[0]
    return f"The nearest valid one is {nearest}."


def is_adam_block(config: Json) -> bool:
    """Whether the optimizer block is absent or names a form of Adam."""
    kind = str(lookup(config, "optimizer.type") or "auto").lower()
    return kind in ("auto", "adam", "adamw", "fusedadam", "cpuadam", "deepspeedcpuadam")


def unsupported_keys(config: Json) -> Iterator[str]:
    """The paths whose values turn on something that dstrainer's update does not go with."""
    for path, (is_unsupported, _) in _UNSUPPORTED.items():
        value = lookup(config, path)
        if value not in (None, "auto") and is_unsupported(value):
            yield path


def _unsupported_settings(config: Json) -> Iterator[str]:
    for path in unsupported_keys(config):
        _, reason = _UNSUPPORTED[path]
        yield f"{path} cannot be {lookup(config, path)!r}: {reason}."
    if not is_adam_block(config):
        kind = lookup(config, "optimizer.type")
        yield f"optimizer.type cannot be {kind!r}: use AdamW or remove the block, and choose with --optimizer.name."
