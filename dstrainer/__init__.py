"""Memory-optimized training on DeepSpeed ZeRO."""

from typing import TYPE_CHECKING, Any

from dstrainer.api.callback import Callback
from dstrainer.api.task import BuildContext, Loss, Samples, Step, Task
from dstrainer.config import TrainConfig
from dstrainer.errors import TrainingError, UnreadableSample, UserError
from dstrainer.version import __version__ as __version__

if TYPE_CHECKING:
    from dstrainer.training.trainer import Trainer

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
        from dstrainer.training.trainer import Trainer

        return Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
