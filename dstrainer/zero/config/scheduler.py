"""A config's `scheduler` block, run by DeepSpeed's own classes so that the rates are those that it would give."""

import difflib
import inspect
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from deepspeed.runtime import lr_schedules

from dstrainer.config import ScheduleConfig, ScheduleName
from dstrainer.errors import UserError
from dstrainer.update.lr_schedules import Rates, Schedule
from dstrainer.zero.config.merge import Merger
from dstrainer.zero.config.read import Json, assign

logger = logging.getLogger(__name__)

# DeepSpeed's schedulers that --schedule.name has too.
_SHAPES: dict[str, ScheduleName] = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_PARAMS = "scheduler.params"
_WARMUP = f"{_PARAMS}.warmup_num_steps"
_FLOOR = f"{_PARAMS}.cos_min_ratio"


def merge_schedule(merger: Merger, given: ScheduleConfig, lr: float) -> ScheduleConfig:
    """Merge the --schedule options with the file's block, and write the result to both.

    A block without a warm-up is removed.
    """
    kind = merger.stated("scheduler.type")
    if kind is None:
        if merger.stated(_PARAMS):
            raise UserError(f"{merger.name}: the scheduler block has params but no type. Add one, such as WarmupLR.")
        merger.file.pop("scheduler", None)
        return _with_defaults(given)
    _check_block(merger, kind)
    shape = _SHAPES.get(kind)
    if given.name not in (None, shape):
        merger.conflict("schedule.name", given.name, "scheduler.type", kind)
    if shape is None and given.warmup_steps:
        merger.conflict("schedule.warmup_steps", given.warmup_steps, "scheduler.type", f"{kind}, which has its own")
    if shape != "cosine" and given.min_ratio:
        merger.conflict("schedule.min_ratio", given.min_ratio, "scheduler.type", f"{kind}, which has no floor")
    if shape is None:
        return given

    warmup = merger.choose("schedule.warmup_steps", given.warmup_steps, _WARMUP, merger.number(_WARMUP, whole=True))
    floor = merger.choose("schedule.min_ratio", given.min_ratio, _FLOOR, merger.number(_FLOOR))
    params = merger.file["scheduler"].get("params")
    if not isinstance(params, dict):
        params = {}
    # A key that is left out means DeepSpeed's default, unlike one that says "auto".
    if warmup is None and "warmup_num_steps" not in params:
        warmup = _parameters_of(kind)["warmup_num_steps"].default
    merged = replace(given, name=shape, warmup_steps=warmup, min_ratio=floor)
    if not warmup:
        # DeepSpeed's classes refuse to go without a warm-up, and ours have the same shapes.
        _remove_block(merger)
        return _with_defaults(merged)

    merger.file["scheduler"]["params"] = params
    assign(merger.file, _WARMUP, warmup)
    if shape != "cosine":
        assign(merger.file, f"{_PARAMS}.warmup_max_lr", lr)
    elif floor is not None:
        assign(merger.file, _FLOOR, floor)
    return merged


def _remove_block(merger: Merger) -> None:
    total = merger.number(f"{_PARAMS}.total_num_steps", whole=True)
    if total is not None:
        logger.warning("%s: without a warm-up the decay spans the run, not total_num_steps (%d).", merger.name, total)
    del merger.file["scheduler"]


def _parameters_of(kind: str) -> Mapping[str, inspect.Parameter]:
    """The constructor arguments of DeepSpeed's scheduler class. The first is the optimizer."""
    return inspect.signature(getattr(lr_schedules, kind)).parameters


def _with_defaults(config: ScheduleConfig) -> ScheduleConfig:
    return replace(
        config, name=config.name or "constant", warmup_steps=config.warmup_steps or 0, min_ratio=config.min_ratio or 0.0
    )


def _check_block(merger: Merger, kind: Any) -> None:
    """Raise unless the block names one of DeepSpeed's schedulers, and only arguments that it takes."""
    if kind not in lr_schedules.VALID_LR_SCHEDULES:
        valid = ", ".join(lr_schedules.VALID_LR_SCHEDULES)
        raise UserError(
            f"{merger.name}: scheduler.type {kind!r} is not one of {valid}. Or remove it and use --schedule.name."
        )
    known = list(_parameters_of(kind))[1:]
    params = merger.stated(_PARAMS) or {}
    if not isinstance(params, dict):
        raise UserError(f"{merger.name}: {_PARAMS} is {params!r}; it must be a block in braces.")
    for key in params:
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise UserError(
                f"{merger.name}: unknown key {_PARAMS}.{key} for {kind}. The nearest valid one is {nearest}."
            )


def complete_block(block: Json, total_steps: int, name: str) -> None:
    """Fill in what depends on the run's length."""
    params = block.setdefault("params", {})
    if block["type"] not in ("WarmupDecayLR", "WarmupCosineLR"):
        return
    params.setdefault("total_num_steps", total_steps)
    if params["total_num_steps"] != total_steps:
        logger.warning("%s: the schedule spans %s steps, and the run %d.", name, params["total_num_steps"], total_steps)


def deepspeed_schedule(block: Json, lr: float, betas: tuple[float, float], name: str) -> Schedule:
    """The block's schedule as a function of the step. A scheduler is made for each call, so there is no state."""

    def rates(steps_done: int) -> Rates:
        dummy = torch.optim.Adam([torch.zeros(1)], lr=lr, betas=betas)
        scheduler_class = getattr(lr_schedules, block["type"])
        # Each run counts from its own first step, whatever the block says.
        arguments = block["params"] | {"last_batch_iteration": -1}
        scheduler = scheduler_class(dummy, **arguments)
        if steps_done:
            scheduler.step(steps_done - 1)
        group = dummy.param_groups[0]
        return Rates(group["lr"], group["betas"])

    try:
        rates(1)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name}: the scheduler block is not valid for {block['type']}: {error}") from None
    return rates
