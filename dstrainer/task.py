"""An import path that programs rely on. The code is in dstrainer.api.task."""

from dstrainer.api.task import BuildContext, Loss, Samples, Step, Task

__all__ = ["BuildContext", "Loss", "Samples", "Step", "Task"]
