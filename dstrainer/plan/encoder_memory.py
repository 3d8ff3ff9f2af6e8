"""What a task with frozen encoders tells the plan beyond `Task`: their memory, and options that save some."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from dstrainer.api.task import Task

# Values of a task's options by name.
TaskOptions = Mapping[str, Any]


@dataclass(frozen=True)
class EncoderMemory:
    """The bytes of one rank's encoders."""

    # On the device throughout.
    resident: int = 0
    # The most that one of them adds while it works, outside the passes: its activations, and weights that it fetches.
    working: int = 0
    # The weights that wait in host memory.
    offloaded: int = 0
    # On the device for each sample of a micro-batch: its pixels.
    per_sample: int = 0


@runtime_checkable
class HasEncoders(Protocol):
    def encoder_memory(self) -> EncoderMemory: ...

    def memory_savings(self) -> list[TaskOptions]:
        """Changes that need less memory and leave the networks' shapes as they are, the mildest first."""

    def planned_with(self, options: TaskOptions) -> Task:
        """A copy of the task with some of those changes, to be planned only."""
