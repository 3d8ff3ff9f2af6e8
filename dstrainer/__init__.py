"""Memory-optimized training on DeepSpeed ZeRO."""

from typing import TYPE_CHECKING, Any

from dstrainer.callbacks.base import Callback
from dstrainer.config import TrainConfig
from dstrainer.errors import TrainingError, UnreadableSample, UserError
from dstrainer.task import BuildContext, Loss, Samples, Step, Task

if TYPE_CHECKING:
    from dstrainer.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "BuildContext",
    "Callback",
    "Loss",
    "Samples",
    "Step",
    "Task",
    "TrainConfig",
    "Trainer",
    "TrainingError",
    "UnreadableSample",
    "UserError",
]


def __getattr__(name: str) -> Any:
    # Trainer brings in torch and DeepSpeed, which take seconds to import.
    if name == "Trainer":
        from dstrainer.trainer import Trainer

        return Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
