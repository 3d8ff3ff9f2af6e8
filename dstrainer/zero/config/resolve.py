"""Resolve the options and the DeepSpeed file into one complete set of settings."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError

from dstrainer.config import OptimizerConfig, TrainConfig
from dstrainer.config.resolved import ResolvedConfig, ResolvedOptimizerConfig, resolve_as
from dstrainer.errors import UserError
from dstrainer.update.backends import backend_for
from dstrainer.utils.batch_size import accumulation_steps
from dstrainer.utils.sizes import parse_size
from dstrainer.zero import gather_limits
from dstrainer.zero.config.merge import Merger
from dstrainer.zero.config.read import Json, assign, lookup, read_config, remove
from dstrainer.zero.config.scheduler import merge_schedule
from dstrainer.zero.config.settings import SIZES_BY_HIDDEN_SIZE, Settings
from dstrainer.zero.config.validate import ZERO, check_keys

logger = logging.getLogger(__name__)

DEFAULT_GLOBAL_BATCH_SIZE = 8
_DEFAULT_MAX_GRAD_NORM = 1.0
_ADAM_DEFAULTS: dict[str, Any] = {"lr": 2e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_GLOBAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"


@dataclass(frozen=True)
class ResumedSettings:
    """The settings of the run that is being continued. They apply where neither an option nor the file speaks."""

    global_batch_size: int | None = None
    micro_batch_size: int = 1
    # Whether the checkpoint records its file's gradient_accumulation_steps, and the number if the file gave one.
    records_accumulation: bool = False
    stated_accumulation: int | None = None
    # The lr, betas, eps and weight_decay of a plain DeepSpeed run.
    optimizer: Mapping[str, Any] = field(default_factory=dict)
    rounds_ties_to_even: bool = False


def resolve_settings(
    given: TrainConfig, world_size: int, fast_precisions: Sequence[str], resumed: ResumedSettings | None = None
) -> Settings:
    """Read the DeepSpeed file and merge the options with it. A disagreement between the two is a UserError."""
    file = read_config(given.deepspeed)
    check_keys(file, given.deepspeed)
    merger = Merger(file, given.deepspeed)
    _resolve_layout(merger)
    stated_accumulation = merger.number(_ACCUMULATION, whole=True, least=1)
    global_batch, micro_batch = _merge_batch(merger, given, stated_accumulation, world_size, resumed)
    optimizer = _merge_optimizer(merger, given.optimizer, resumed.optimizer if resumed else {})
    stated_clipping = merger.number("gradient_clipping")
    clipping = merger.choose("max_grad_norm", given.max_grad_norm, "gradient_clipping", stated_clipping)
    config = resolve_as(
        ResolvedConfig,
        given,
        global_batch_size=global_batch,
        micro_batch_size=micro_batch,
        precision=_merge_precision(merger, given.precision, fast_precisions),
        max_grad_norm=_DEFAULT_MAX_GRAD_NORM if clipping is None else clipping,
        optimizer=optimizer,
        schedule=merge_schedule(merger, given.schedule, optimizer.lr),
    )
    merger.raise_conflicts()
    config.check()

    accumulation = accumulation_steps(global_batch, micro_batch, world_size)
    sized_by_model = [key for key in SIZES_BY_HIDDEN_SIZE if file[ZERO].get(key) == "auto"]
    sized_by_model += _open_gather_limits(file[ZERO])
    deepspeed = _completed_file(file, config, accumulation)
    settings = Settings(config, deepspeed, accumulation, stated_accumulation, sized_by_model)
    settings.keeps_ties_to_even = bool(resumed and resumed.rounds_ties_to_even and not config.split_masters)
    _check_combination(settings)
    _check_state_on_disk(settings)
    return settings


def _completed_file(file: Json, config: ResolvedConfig, accumulation: int) -> Json:
    """The file with the resolved options written into it."""
    completed = _without_auto(file)
    completed[_GLOBAL] = config.global_batch_size
    completed[_MICRO] = config.micro_batch_size
    completed[_ACCUMULATION] = accumulation
    completed["gradient_clipping"] = config.max_grad_norm
    params = {key: getattr(config.optimizer, key) for key in _ADAM_DEFAULTS}
    completed["optimizer"] = {"type": "AdamW", "params": params}
    for precision in ("bf16", "fp16"):
        assign(completed, f"{precision}.enabled", config.precision == precision)
    return completed


def _open_gather_limits(zero: Json) -> list[str]:
    """The ZeRO-3 gather limits that we choose: those that are "auto", and with offload those that are absent."""
    if zero["stage"] != 3:
        return []
    is_offloaded = lookup(zero, "offload_optimizer.device") in ("cpu", "nvme")
    open_limits = []
    for key in (gather_limits.LIVE, gather_limits.REUSE):
        # Each limit has two spellings.
        stated = [zero[name] for name in (key, f"stage3_{key}") if zero.get(name) is not None]
        if stated == ["auto"] or (is_offloaded and not stated):
            open_limits.append(key)
    return open_limits


def _without_auto(block: Json) -> Json:
    """A copy without the "auto" values. Where nothing else has decided, "auto" means DeepSpeed's default."""
    result = {}
    for key, value in block.items():
        if isinstance(value, dict):
            result[key] = _without_auto(value)
        elif value not in ("auto", None):
            result[key] = value
    return result


def _resolve_layout(merger: Merger) -> None:
    """Settle the file's stage and offload devices in place. "auto" means those of the default preset."""
    file = merger.file
    if file.get(ZERO) == "auto":
        file[ZERO] = {"stage": "auto", "offload_optimizer": "auto"}
    file[ZERO] = file.get(ZERO) or {}
    zero = file[ZERO]
    if zero.get("stage", 0) is None:
        raise UserError(f"{merger.name}: {ZERO}.stage is null. Write 0, 1, 2 or 3.")
    if zero.get("stage") == "auto":
        zero["stage"] = 2
    zero["stage"] = merger.number(f"{ZERO}.stage", whole=True) or 0
    for block, first_stage, default in (("offload_optimizer", 1, "cpu"), ("offload_param", 3, "none")):
        if zero.get(block) == "auto":
            zero[block] = {"device": "auto"}
        device = lookup(zero, f"{block}.device")
        if zero["stage"] < first_stage:
            remove(zero, block)
            if device in ("cpu", "nvme"):
                logger.warning("%s: %s has no effect below stage %d and is ignored.", merger.name, block, first_stage)
        elif device == "auto":
            zero[block]["device"] = default


def _merge_batch(
    merger: Merger, given: TrainConfig, accumulation: int | None, world_size: int, resumed: ResumedSettings | None
) -> tuple[int, int]:
    """The global and the micro-batch size. `accumulation` is the file's."""

    def merged(option: str, path: str) -> int | None:
        stated = merger.number(path, whole=True, least=1)
        return merger.choose(option, getattr(given, option), path, stated)

    global_batch = merged("global_batch_size", _GLOBAL)
    micro_batch = merged("micro_batch_size", _MICRO)
    # A file's accumulation was written for one world size. On a resume it counts only if the user has changed it.
    is_binding = accumulation is not None
    if resumed and is_binding:
        is_binding = resumed.records_accumulation and resumed.stated_accumulation != accumulation

    if not global_batch and resumed and not is_binding:
        global_batch = resumed.global_batch_size
    if not global_batch:
        across_ranks = (micro_batch or 1) * world_size
        global_batch = across_ranks * accumulation if accumulation else max(DEFAULT_GLOBAL_BATCH_SIZE, across_ranks)

    if not micro_batch and accumulation:
        micro_batch = accumulation_steps(global_batch, accumulation, world_size)
        if resumed and not is_binding:
            # Fewer ranks have no more memory each.
            micro_batch = min(micro_batch, resumed.micro_batch_size)
    micro_batch = micro_batch or 1

    needed = accumulation_steps(global_batch, micro_batch, world_size)
    if is_binding and needed != accumulation and not resumed and not merger.conflicts:
        merger.conflicts.append(
            f"  a global batch of {global_batch} in micro-batches of {micro_batch} on {world_size} rank(s) takes "
            f"{needed} accumulation step(s) (--global_batch_size, --micro_batch_size), "
            f"but {_ACCUMULATION} is {accumulation}"
        )
    return global_batch, micro_batch


def _merge_optimizer(merger: Merger, given: OptimizerConfig, inherited: Mapping[str, Any]) -> ResolvedOptimizerConfig:
    """Take each value from the option, the file, the plain DeepSpeed run that is continued, or else the default."""
    defaults = _ADAM_DEFAULTS | dict(inherited)
    stated = {key: merger.number(f"optimizer.params.{key}") for key in ("lr", "eps", "weight_decay")}
    stated["betas"] = _stated_betas(merger, given.betas or defaults["betas"])
    options = {key: getattr(given, key) for key in _ADAM_DEFAULTS}
    if given.betas:
        # A program may have given a list.
        options["betas"] = (given.betas[0], given.betas[1])
    values = {}
    for key, option in options.items():
        values[key] = merger.choose(f"optimizer.{key}", option, f"optimizer.params.{key}", stated[key])

    # A scheduler's own peak overrules the optimizer block's rate, in DeepSpeed too.
    peak_path = "scheduler.params.warmup_max_lr"
    peak = merger.number(peak_path)
    if peak is not None:
        values["lr"] = merger.choose("optimizer.lr", given.lr, peak_path, peak)
    scheduler = merger.stated("scheduler.type")
    if scheduler in ("OneCycle", "LRRangeTest") and given.lr not in (None, stated["lr"]):
        merger.conflict("optimizer.lr", given.lr, "scheduler.type", f"{scheduler}, which sets the rate itself")

    for key, value in values.items():
        if value is None:
            values[key] = defaults[key]
    values["betas"] = tuple(values["betas"])
    is_coupled = any(merger.stated(f"optimizer.params.{key}") is False for key in ("adam_w_mode", "adamw_mode"))
    if is_coupled and values["weight_decay"] and str(merger.stated("optimizer.type")).lower() != "adamw":
        raise UserError(f"{merger.name}: Adam with coupled weight decay is not supported. Remove adam_w_mode.")
    return resolve_as(ResolvedOptimizerConfig, given, **values)


def _stated_betas(merger: Merger, fallbacks: Sequence[float]) -> tuple[float, ...] | None:
    """The file's betas, of which one may be "auto"."""
    path = "optimizer.params.betas"
    betas = merger.stated(path)
    if betas is None:
        return None
    if not isinstance(betas, list) or len(betas) != 2:
        raise UserError(f'{merger.name}: {path} is {betas!r}; it must be "auto" or two numbers.')
    numbers = []
    for beta, fallback in zip(betas, fallbacks, strict=True):
        numbers.append(fallback if beta == "auto" else merger.checked_number(path, beta))
    return tuple(numbers)


def _merge_precision(merger: Merger, given: str, fast_precisions: Sequence[str]) -> str:
    """The option's precision, the file's, or else the best of the hardware's that the file leaves open."""
    enabled = {name: lookup(merger.file, f"{name}.enabled") for name in ("bf16", "fp16")}
    for name, value in enabled.items():
        if value not in (None, "auto", True, False):
            raise UserError(f'{merger.name}: {name}.enabled is {value!r}; it must be true, false or "auto".')
        if given != "auto" and value in (True, False) and bool(value) != (given == name):
            merger.conflict("precision", given, f"{name}.enabled", str(bool(value)).lower())
    stated = [name for name, value in enabled.items() if value and value != "auto"]
    if len(stated) == 2:
        raise UserError(f"{merger.name}: bf16.enabled and fp16.enabled are both true. Choose one.")
    if given != "auto":
        return given
    if stated:
        return stated[0]
    # A file that turns one format off and is silent on the other means fp32.
    left_open = ("auto",) if False in enabled.values() else ("auto", None)
    for name in fast_precisions:
        if enabled[name] in left_open:
            return name
    return "fp32"


def _parse_with_deepspeed(settings: Settings) -> Any:
    """DeepSpeed's own reading of the config. Its complaints become one UserError."""
    try:
        # First as the file has it, since `engine_config` overrides some of its values.
        settings.parsed_zero_block()
        return DeepSpeedConfig(settings.engine_config())
    except (DeepSpeedConfigError, AssertionError, ValueError, TypeError, AttributeError) as error:
        reasons = []
        # pydantic's error lists each key.
        for detail in error.errors() if hasattr(error, "errors") else []:
            key = ".".join(map(str, detail["loc"]))
            reasons.append(f"{key} is {detail['input']!r}: {detail['msg']}")
        cause = "; ".join(reasons) or error
        raise UserError(f"{settings.config.deepspeed} is not a valid DeepSpeed config: {cause}") from None


def _check_combination(settings: Settings) -> None:
    """Refuse settings that are valid alone, and not together."""
    config = settings.config
    name = config.deepspeed
    parsed = _parse_with_deepspeed(settings)
    optimizers = [config.optimizer.name]
    optimizers += [own.optimizer for own in config.networks.values() if own.optimizer]
    for optimizer in optimizers:
        if settings.stage and backend_for(optimizer, offloaded=settings.offloads("optimizer")).needs_whole_tensors:
            raise UserError(
                f"--optimizer.name {optimizer} needs each weight's matrix shape, and ZeRO stage {settings.stage} "
                "flattens the weights into shards. Use --deepspeed zero0, or another optimizer."
            )
    if settings.stage and parsed.zero_config.reduce_scatter:
        for key, default in (("prescale_gradients", False), ("gradient_predivide_factor", 1)):
            if getattr(parsed, key) != default:
                raise UserError(f"{name}: {key} cannot be used with reduce_scatter. Remove it, or turn that off.")
    if parsed.param_dtype not in (None, config.precision):
        raise UserError(f"{name}: data_types.param_dtype is not the precision, {config.precision}. Remove it.")
    accumulates_in_other_dtype = parsed.grad_accum_dtype not in (None, config.precision)
    can_do_so = settings.stage >= 2 or (settings.stage == 1 and settings.offloads("optimizer"))
    if accumulates_in_other_dtype and not can_do_so:
        raise UserError(f"{name}: data_types.grad_accum_dtype needs stage 2 or 3, or stage 1 with optimizer offload.")


def _check_state_on_disk(settings: Settings) -> None:
    budget = parse_size("host_state_budget", settings.config.host_state_budget)
    if settings.spill_dir and settings.lean_obstacle:
        raise UserError(
            f"State on disk (--offload_dir, or NVMe offload) needs lean offload, but {settings.lean_obstacle}. "
            "Use --deepspeed zero3_nvme."
        )
    if budget and not settings.spill_dir:
        raise UserError("--host_state_budget needs a place for the rest of the state: give --offload_dir.")
