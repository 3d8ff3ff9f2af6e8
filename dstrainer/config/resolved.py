"""A run's options once the DeepSpeed file, the checkpoint and the defaults have filled in what the user left open.

The classes only narrow their bases' types. `zero.config.resolve` makes them, and callbacks see them.
"""

from dataclasses import fields
from typing import Any, Literal, TypeVar

from dstrainer.config.groups import OptimizerConfig
from dstrainer.config.train_config import TrainConfig

T = TypeVar("T")


class ResolvedOptimizerConfig(OptimizerConfig):
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class ResolvedConfig(TrainConfig):
    """What is still None here, such as `max_minutes`, is switched off."""

    global_batch_size: int
    micro_batch_size: int
    precision: Literal["bf16", "fp16", "fp32"]
    max_grad_norm: float
    optimizer: ResolvedOptimizerConfig


def resolve_as(resolved_type: type[T], given: Any, **values: Any) -> T:
    """The given dataclass as its resolved type, with these values in the place of its own."""
    given_values = {each.name: getattr(given, each.name) for each in fields(given)}
    return resolved_type(**given_values | values)
