"""The built-in callbacks, which observe a run. Importing this is quick."""

from dstrainer.callbacks.profiler import Profiler

__all__ = ["Profiler"]
