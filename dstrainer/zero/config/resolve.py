"""Resolve the options and the DeepSpeed file into one complete set of settings."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from dstrainer.config import OptimizerConfig, TrainConfig
from dstrainer.errors import UserError
from dstrainer.update.lr_schedules import Rates, Schedule, batch_lr_factor, lr_ratio
from dstrainer.utils.batch_size import accumulation_steps
from dstrainer.zero import gather_limits
from dstrainer.zero.accelerator import DTYPES
from dstrainer.zero.config.merge import Merger
from dstrainer.zero.config.read import Json, assign, lookup, read_config, remove
from dstrainer.zero.config.scheduler import complete_block, deepspeed_schedule, merge_schedule
from dstrainer.zero.config.validate import ZERO, check_keys

logger = logging.getLogger(__name__)

DEFAULT_GLOBAL_BATCH_SIZE = 8
_ADAM_DEFAULTS: dict[str, Any] = {"lr": 2e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_GLOBAL, _MICRO, _ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
# "auto" in these keys means a multiple of a power of the hidden size, as it does to transformers.
_BY_HIDDEN_SIZE = {
    "reduce_bucket_size": (1.0, 2),
    "stage3_prefetch_bucket_size": (0.9, 2),
    "stage3_param_persistence_threshold": (10.0, 1),
}
# A trained parameter's master, 16-bit gradient and 8-bit moments.
_STATE_BYTES = 8


@dataclass(frozen=True)
class ModelSize:
    """What the "auto" sizes follow from."""

    hidden_size: int
    # The parameters of the largest layer that is recomputed; 0 if none is.
    recomputed_layer: int
    trained_parameters: int


@dataclass
class Settings:
    """`config` and `deepspeed` say the same, and neither leaves anything to "auto" once the model is known."""

    config: TrainConfig
    deepspeed: Json
    global_batch_size: int
    micro_batch_size: int
    accumulation: int
    stated_accumulation: int | None
    sized_by_model: list[str]

    @property
    def stage(self) -> int:
        return int(lookup(self.deepspeed, f"{ZERO}.stage"))

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.precision]

    def offloads(self, what: str) -> bool:
        return bool(lookup(self.deepspeed, f"{ZERO}.offload_{what}.device") == "cpu")

    def pins(self, what: str) -> bool:
        return self.offloads(what) and bool(getattr(self.parsed_zero_block(), f"offload_{what}").pin_memory)

    def parsed_zero_block(self) -> Any:
        """With DeepSpeed's defaults."""
        return DeepSpeedZeroConfig(**self.deepspeed[ZERO])

    @property
    def lean_obstacle(self) -> str | None:
        """Why this run does not use lean offload; None if it does."""
        if not self.config.lean_offload:
            return "--lean_offload is false"
        if not self.offloads("optimizer"):
            return "the optimizer is not offloaded"
        if not self._sums_in_own_dtype:
            return "the config asks for accumulation in another dtype"
        return None

    @property
    def is_lean(self) -> bool:
        return self.lean_obstacle is None

    @property
    def accumulates_in_own_dtype(self) -> bool:
        return self.accumulation > 1 and self._sums_in_own_dtype

    @property
    def _sums_in_own_dtype(self) -> bool:
        return lookup(self.deepspeed, "data_types.grad_accum_dtype") in (None, self.config.precision)

    def fit_to_model(self, model: ModelSize, world_size: int, free_device_bytes: int | None) -> None:
        """The free memory is what the weights leave on the fullest device; None if it is not limited."""
        if free_device_bytes is not None and not self.offloads("optimizer"):
            free_device_bytes = max(0, free_device_bytes - _STATE_BYTES * model.trained_parameters // world_size)
        limits = gather_limits.choose(model.recomputed_layer, self.dtype.itemsize, free_device_bytes)
        for key in self.sized_by_model:
            if key in limits:
                self.deepspeed[ZERO][f"stage3_{key}"] = limits[key]
            else:
                factor, power = _BY_HIDDEN_SIZE[key]
                self.deepspeed[ZERO][key] = max(1, int(factor * model.hidden_size**power))

    def engine_config(self, world_size: int | None = None) -> Json:
        """What DeepSpeed is given. The update, with its clipping and schedule, is ours."""
        config = {key: value for key, value in self.deepspeed.items() if key not in ("optimizer", "scheduler")}
        overrides = {
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        # DeepSpeed derives the padded global batch from the other two.
        del config[_GLOBAL]
        config = copy.deepcopy(config | overrides)
        # DeepSpeed would wait for the device around each micro-batch, to time a figure that our own log has.
        config.setdefault("timers", {"throughput": {"enabled": False}})
        if self.config.precision != "fp16":
            # DeepSpeed would round each batch to fp16 all the same.
            config["fp16"].pop("auto_cast", None)
        zero = config[ZERO]
        # We pin what crosses the bus. DeepSpeed would pin the masters too, and each weight twice.
        if self.offloads("param"):
            zero["offload_param"]["pin_memory"] = False
        if self.is_lean:
            zero["offload_optimizer"]["pin_memory"] = False
        if self.is_lean and world_size == 1:
            # A lone rank reduces nothing, so it needs no bucket, and no wait for one.
            zero["reduce_bucket_size"] = 1
            zero["overlap_comm"] = self.stage == 3 and self.parsed_zero_block().overlap_comm
        return config

    def schedule(self, total_steps: int) -> Schedule:
        of_run = self._schedule_of_run(total_steps)
        own = {name: self._schedule_of_network(name, of_run, total_steps) for name in self.config.networks}
        return lambda done: replace(of_run(done), networks={name: schedule(done) for name, schedule in own.items()})

    def _schedule_of_network(self, name: str, of_run: Schedule, total_steps: int) -> Schedule:
        own, config = self.config.networks[name], self.config.of_network(name)
        lr, run_lr = config.optimizer.lr or 0.0, self.config.optimizer.lr
        if own.schedule or "scheduler" not in self.deepspeed:
            peak = lr * batch_lr_factor(config.optimizer, self.global_batch_size)
            return lambda done: Rates(peak * lr_ratio(config.schedule, done, total_steps))
        if own.lr and not run_lr:
            raise UserError(f"--networks.{name}.lr cannot scale a scheduler block whose rate is 0. Give it a schedule.")
        share = lr / run_lr if run_lr else 0.0
        return lambda done: Rates(share * of_run(done).lr, own.betas or of_run(done).betas)

    def _schedule_of_run(self, total_steps: int) -> Schedule:
        optimizer, name = self.config.optimizer, self.config.deepspeed
        lr, factor = optimizer.lr, batch_lr_factor(optimizer, self.global_batch_size)
        assert lr is not None and optimizer.betas is not None
        if block := self.deepspeed.get("scheduler"):
            complete_block(block, total_steps, name)
            unscaled = deepspeed_schedule(block, lr, optimizer.betas, name)
            return lambda done: replace(rates := unscaled(done), lr=rates.lr * factor)
        return lambda done: Rates(lr * factor * lr_ratio(self.config.schedule, done, total_steps))


def resolve_settings(
    given: TrainConfig, world_size: int, fast_precisions: Sequence[str], resumed: Mapping[str, Any] | None = None
) -> Settings:
    """`resumed` is the run state of the checkpoint that the run continues."""
    file = read_config(given.deepspeed)
    check_keys(file, given.deepspeed)
    merger = Merger(file, given.deepspeed)
    _resolve_layout(merger)
    stated_accumulation = merger.number(_ACCUMULATION, whole=True, least=1)
    global_batch, micro_batch = _merge_batch(merger, given, stated_accumulation, world_size, resumed)
    optimizer = _merge_optimizer(merger, given.optimizer, (resumed or {}).get("optimizer", {}))
    assert optimizer.lr is not None
    clipping = merger.choose(
        "max_grad_norm", given.max_grad_norm, "gradient_clipping", merger.number("gradient_clipping")
    )
    config = replace(
        given,
        global_batch_size=global_batch,
        micro_batch_size=micro_batch,
        precision=_merge_precision(merger, given.precision, fast_precisions),
        max_grad_norm=1.0 if clipping is None else clipping,
        optimizer=optimizer,
        schedule=merge_schedule(merger, given.schedule, optimizer.lr),
    )
    merger.raise_conflicts()
    config.check()
    accumulation = accumulation_steps(global_batch, micro_batch, world_size)
    sized_by_model = [key for key in _BY_HIDDEN_SIZE if file[ZERO].get(key) == "auto"] + _open_gather_limits(file[ZERO])
    resolved = _without_auto(file)
    resolved |= {_GLOBAL: global_batch, _MICRO: micro_batch, _ACCUMULATION: accumulation}
    resolved["gradient_clipping"] = config.max_grad_norm
    resolved["optimizer"] = {"type": "AdamW", "params": {key: getattr(optimizer, key) for key in _ADAM_DEFAULTS}}
    for precision in ("bf16", "fp16"):
        assign(resolved, f"{precision}.enabled", config.precision == precision)
    settings = Settings(config, resolved, global_batch, micro_batch, accumulation, stated_accumulation, sized_by_model)
    _check_combination(settings)
    return settings


def _open_gather_limits(zero: Json) -> list[str]:
    """Those that are left to us: by "auto", or with an offloaded optimizer by silence. Each has two spellings."""
    if zero["stage"] != 3:
        return []
    is_offloaded = lookup(zero, "offload_optimizer.device") == "cpu"
    open_limits = []
    for key in (gather_limits.LIVE, gather_limits.REUSE):
        stated = [zero[name] for name in (key, f"stage3_{key}") if zero.get(name) is not None]
        if stated == ["auto"] or (is_offloaded and not stated):
            open_limits.append(key)
    return open_limits


def _without_auto(block: Json) -> Json:
    """Where nothing else has decided, "auto" means DeepSpeed's default."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in block.items()
        if value not in ("auto", None)
    }


def _resolve_layout(merger: Merger) -> None:
    """An "auto" stage or offload device is that of the default preset."""
    file = merger.file
    if file.get(ZERO) == "auto":
        file[ZERO] = {"stage": "auto", "offload_optimizer": "auto"}
    zero = file[ZERO] = file.get(ZERO) or {}
    if zero.get("stage", 0) is None:
        raise UserError(f"{merger.name}: {ZERO}.stage is null. Write 0, 1, 2 or 3.")
    zero["stage"] = 2 if zero.get("stage") == "auto" else merger.number(f"{ZERO}.stage", whole=True) or 0
    for block, first_stage, default in (("offload_optimizer", 1, "cpu"), ("offload_param", 3, "none")):
        if zero.get(block) == "auto":
            zero[block] = {"device": "auto"}
        device = lookup(zero, f"{block}.device")
        if zero["stage"] < first_stage:
            remove(zero, block)
            if device == "cpu":
                logger.warning("%s: %s has no effect below stage %d and is ignored.", merger.name, block, first_stage)
        elif device == "auto":
            zero[block]["device"] = default


def _merge_batch(
    merger: Merger, given: TrainConfig, accumulation: int | None, world_size: int, resumed: Mapping[str, Any] | None
) -> tuple[int, int]:
    def merged(option: str, path: str) -> int | None:
        return merger.choose(option, getattr(given, option), path, merger.number(path, whole=True, least=1))

    global_batch, micro_batch = merged("global_batch_size", _GLOBAL), merged("micro_batch_size", _MICRO)
    saved = resumed or {}
    # A file's accumulation was written for one world size. On a resume it counts only if the user has changed it.
    binding = accumulation is not None and (not saved or saved.get("stated_accumulation", accumulation) != accumulation)
    if not global_batch and not binding:
        global_batch = saved.get("global_batch_size")
    if not global_batch:
        across_ranks = (micro_batch or 1) * world_size
        global_batch = across_ranks * accumulation if accumulation else max(DEFAULT_GLOBAL_BATCH_SIZE, across_ranks)
    if not micro_batch and accumulation:
        micro_batch = accumulation_steps(global_batch, accumulation, world_size)
        if not binding:
            # Fewer ranks have no more memory each.
            micro_batch = min(micro_batch, saved.get("config", {}).get("micro_batch_size", 1))
    micro_batch = micro_batch or 1
    needed = accumulation_steps(global_batch, micro_batch, world_size)
    if binding and needed != accumulation and not saved and not merger.conflicts:
        merger.conflicts.append(
            f"  a global batch of {global_batch} in micro-batches of {micro_batch} on {world_size} rank(s) takes "
            f"{needed} accumulation step(s) (--global_batch_size, --micro_batch_size), "
            f"but {_ACCUMULATION} is {accumulation}"
        )
    return global_batch, micro_batch


def _merge_optimizer(merger: Merger, given: OptimizerConfig, inherited: Mapping[str, Any]) -> OptimizerConfig:
    """`inherited` holds the values of a plain DeepSpeed run that is being continued."""
    stated = {key: merger.number(f"optimizer.params.{key}") for key in ("lr", "eps", "weight_decay")}
    defaults = _ADAM_DEFAULTS | dict(inherited)
    if (betas := merger.stated("optimizer.params.betas")) is not None:
        if not isinstance(betas, list) or len(betas) != 2:
            raise UserError(f'{merger.name}: optimizer.params.betas is {betas!r}; it must be "auto" or two numbers.')
        stated["betas"] = tuple(
            fallback if beta == "auto" else merger.checked_number("optimizer.params.betas", beta)
            for beta, fallback in zip(betas, given.betas or defaults["betas"], strict=True)
        )
    given = replace(given, betas=given.betas and (given.betas[0], given.betas[1]))
    chosen = {
        key: merger.choose(f"optimizer.{key}", getattr(given, key), f"optimizer.params.{key}", stated.get(key))
        for key in _ADAM_DEFAULTS
    }
    # A scheduler's own peak overrules the optimizer block's rate, in DeepSpeed too.
    peak_path = "scheduler.params.warmup_max_lr"
    if (peak := merger.number(peak_path)) is not None:
        chosen["lr"] = merger.choose("optimizer.lr", given.lr, peak_path, peak)
    if (kind := merger.stated("scheduler.type")) in ("OneCycle", "LRRangeTest") and given.lr not in (
        None,
        stated["lr"],
    ):
        merger.conflict("optimizer.lr", given.lr, "scheduler.type", f"{kind}, which sets the rate itself")
    values = {key: defaults[key] if value is None else value for key, value in chosen.items()}
    coupled = any(merger.stated(f"optimizer.params.{key}") is False for key in ("adam_w_mode", "adamw_mode"))
    if coupled and values["weight_decay"] and str(merger.stated("optimizer.type")).lower() != "adamw":
        raise UserError(f"{merger.name}: Adam with coupled weight decay is not supported. Remove adam_w_mode.")
    values["betas"] = tuple(values["betas"])
    return replace(given, **values)


def _merge_precision(merger: Merger, given: str, fast_precisions: Sequence[str]) -> Any:
    enabled = {name: lookup(merger.file, f"{name}.enabled") for name in ("bf16", "fp16")}
    for name, value in enabled.items():
        if value not in (None, "auto", True, False):
            raise UserError(f'{merger.name}: {name}.enabled is {value!r}; it must be true, false or "auto".')
        if given != "auto" and value in (True, False) and bool(value) != (given == name):
            merger.conflict("precision", given, f"{name}.enabled", str(bool(value)).lower())
    stated = [name for name, value in enabled.items() if value not in (None, "auto") and value]
    if len(stated) == 2:
        raise UserError(f"{merger.name}: bf16.enabled and fp16.enabled are both true. Choose one.")
    if given != "auto" or stated:
        return given if given != "auto" else stated[0]
    # A file that turns one format off and is silent on the other means fp32.
    allowed = ("auto",) if False in enabled.values() else ("auto", None)
    return next((name for name in fast_precisions if enabled[name] in allowed), "fp32")


def _check_combination(settings: Settings) -> None:
    name = settings.config.deepspeed
    try:
        # First as the file has it, since `engine_config` overrides some of its values.
        settings.parsed_zero_block()
        parsed = DeepSpeedConfig(settings.engine_config())
    except (DeepSpeedConfigError, AssertionError, ValueError, TypeError, AttributeError) as error:
        details = error.errors() if hasattr(error, "errors") else []
        reasons = "; ".join(
            f"{'.'.join(map(str, each['loc']))} is {each['input']!r}: {each['msg']}" for each in details
        )
        raise UserError(f"{name} is not a valid DeepSpeed config: {reasons or error}") from None
    optimizers = [settings.config.optimizer.name, *(own.optimizer for own in settings.config.networks.values())]
    if "came" in optimizers and settings.stage:
        raise UserError(
            f"--optimizer.name came needs each weight's matrix shape, and ZeRO stage {settings.stage} flattens the "
            "weights into shards. Use --deepspeed zero0, or another optimizer."
        )
    if settings.stage and parsed.zero_config.reduce_scatter:
        for key, default in (("prescale_gradients", False), ("gradient_predivide_factor", 1)):
            if getattr(parsed, key) != default:
                raise UserError(f"{name}: {key} cannot be used with reduce_scatter. Remove it, or turn that off.")
    if parsed.param_dtype not in (None, settings.config.precision):
        raise UserError(f"{name}: data_types.param_dtype is not the precision, {settings.config.precision}. Remove it.")
    mixed = parsed.grad_accum_dtype not in (None, settings.config.precision)
    if mixed and (settings.stage == 0 or (settings.stage == 1 and not settings.offloads("optimizer"))):
        raise UserError(f"{name}: data_types.grad_accum_dtype needs stage 2 or 3, or stage 1 with optimizer offload.")
