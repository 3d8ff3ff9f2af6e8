"""The options of a run, as dataclasses."""

from dstrainer.config.options import (
    CheckpointConfig,
    ClipGuardConfig,
    EmaConfig,
    InitConfig,
    NetworkConfig,
    OptimizerConfig,
    ParameterGroup,
    Precision,
    ScheduleConfig,
    ScheduleName,
    TrainConfig,
    ValidationConfig,
    WandbConfig,
)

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
