"""A run resumes as it began, even where a later release reads the same options in another way."""

from typing import Protocol, runtime_checkable

from dstrainer.api.task import Task
from dstrainer.checkpoint.source import Source
from dstrainer.version import RUN_VERSION

# In a checkpoint's identity. Runs of version 1 lack it.
_KEY = "dstrainer_run_version"


@runtime_checkable
class _Versioned(Protocol):
    def set_run_version(self, version: int) -> None: ...


def continue_run_version(task: Task, source: Source | None) -> dict[str, int]:
    """Tell a task that asks for it the run's version. Returns the entries that record it in the run's identity."""
    if not isinstance(task, _Versioned):
        return {}
    version = RUN_VERSION
    if source and source.run_state.identity is not None:
        version = source.run_state.identity.get(_KEY, 1)
    task.set_run_version(version)
    return {_KEY: version} if version > 1 else {}
