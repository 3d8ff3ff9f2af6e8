"""The options of a run, as dataclasses."""

from dstrainer.config.groups import (
    CheckpointConfig,
    ClipGuardConfig,
    EmaConfig,
    InitConfig,
    NetworkConfig,
    OptimizerConfig,
    ParameterGroup,
    ScheduleConfig,
    ScheduleName,
    ValidationConfig,
    WandbConfig,
)
from dstrainer.config.train_config import Precision, TrainConfig

__all__ = [
    "CheckpointConfig",
    "ClipGuardConfig",
    "EmaConfig",
    "InitConfig",
    "NetworkConfig",
    "OptimizerConfig",
    "ParameterGroup",
    "Precision",
    "ScheduleConfig",
    "ScheduleName",
    "TrainConfig",
    "ValidationConfig",
    "WandbConfig",
]
