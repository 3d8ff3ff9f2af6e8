"""The ranges and combinations that a run's options must keep to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from operator import attrgetter
from types import NoneType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dstrainer.config.options import TrainConfig

_RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "at least 1",
        lambda value: 1 <= value < math.inf,
        "max_steps max_epochs stop_at_step log_every global_batch_size micro_batch_size max_skipped_steps ema.every "
        "optimizer.lr_base_batch_size schedule.cycles validation.max_samples clip_guard.initial_ratio "
        "clip_guard.outlier_ratio ranks_loading_at_once",
    ),
    (
        "0 or more",
        lambda value: 0 <= value < math.inf,
        "seed loader_workers max_grad_norm optimizer.lr optimizer.weight_decay schedule.warmup_steps validation.every "
        "validation.every_epochs clip_guard.decay_steps checkpoint.every checkpoint.every_minutes checkpoint.keep "
        "checkpoint.keep_every checkpoint.mirror_wait_minutes",
    ),
    ("more than 0", lambda value: 0 < value < math.inf, "max_minutes peer_timeout optimizer.eps schedule.power"),
    ("from 0 to 1", lambda value: 0 <= value <= 1, "schedule.min_ratio max_unreadable"),
    ("0 or more and less than 1", lambda value: 0 <= value < 1, "ema.decay"),
    ("two numbers, each 0 or more and less than 1", lambda betas: all(0 <= b < 1 for b in betas), "optimizer.betas"),
    ("a path, not empty", bool, "output_dir deepspeed resume init_from checkpoint.mirror"),
]


def problems(config: TrainConfig) -> list[str]:
    return [*empty_values(config)] or [
        *_range_problems(config),
        *_network_problems(config),
        *_combination_problems(config),
    ]


def empty_values(group: Any, prefix: str = "") -> Iterator[str]:
    """The parser lets any option be null, which a YAML key without a value is."""
    for each in fields(group):
        value = getattr(group, each.name)
        if is_dataclass(value):
            yield from empty_values(value, f"{prefix}{each.name}.")
        elif value is None and each.default is not None and each.default_factory is not NoneType:
            yield f"--{prefix}{each.name} is empty. Give it a value, or leave it out."


def _range_problems(config: TrainConfig) -> Iterator[str]:
    for requirement, holds, options in _RANGES:
        for option in options.split():
            value = attrgetter(option)(config)
            if value is not None and not holds(value):
                yield f"--{option} is {value!r}; it must be {requirement}."
    for group in config.optimizer.groups:
        if not 0 <= group.lr_multiplier < math.inf:
            yield f"--optimizer.groups: the lr_multiplier of {group.pattern!r} must be 0 or more."


def _network_problems(config: TrainConfig) -> Iterator[str]:
    of_run = set(_range_problems(config))
    for name, own in config.networks.items():
        if own is None or (own.schedule and any(empty_values(own.schedule))):
            yield f"--networks.{name} has an empty value. Give it one, or leave it out."
            continue
        for problem in _range_problems(config.of_network(name)):
            if problem not in of_run:
                option = problem.removeprefix("--").removeprefix("optimizer.").replace("ema.", "ema_", 1)
                yield f"--networks.{name}.{option}"


def _combination_problems(config: TrainConfig) -> Iterator[str]:
    for option in ("recomputed_classes", "offload_activations"):
        if getattr(config, option) and not config.gradient_checkpointing:
            yield f"--{option} needs --gradient_checkpointing true."
    averages = config.ema.decay or any(own and own.ema_decay for own in config.networks.values())
    if config.validation.weights != "model" and not averages:
        yield f"--validation.weights {config.validation.weights} needs an average: set --ema.decay."
    if config.clip_guard.enabled and config.max_grad_norm == 0:
        yield "--clip_guard.enabled needs a threshold: set --max_grad_norm above 0."
    if config.checkpoint.mirror and not config.checkpoint.enabled:
        yield "--checkpoint.mirror has nothing to copy: --checkpoint.enabled is false."
    if config.checkpoint.keep_best and not (config.validation.every or config.validation.every_epochs):
        yield "--checkpoint.keep_best needs validation losses: set --validation.every or --validation.every_epochs."
