"""A step's times, memory and throughput."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from dstrainer.data.loader import Batch
from dstrainer.training.state import Run


class StepTimer:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds = {"data_seconds": 0.0, "optimizer_seconds": 0.0, "ema_seconds": 0.0}

    @contextmanager
    def timing(self, name: str, *, on_device: bool = False) -> Iterator[None]:
        """With `on_device` the time is from when the device has done earlier work until it has done the block's."""
        clock = _settled_time if on_device else time.perf_counter
        started = clock()
        with torch.profiler.record_function(name.removesuffix("_seconds")):
            yield
        self._seconds[name] += clock() - started

    def read(self, run: Run, batches: Sequence[Batch]) -> tuple[dict[str, float], int | None]:
        """The largest of each figure over the ranks, and the tokens of all ranks if the task counts them."""
        figures: dict[str, float] = {
            "step_seconds": time.perf_counter() - self._started,
            **self._seconds,
            "checkpoint_stall_seconds": run.saver.take_stall_seconds(),
            "peak_host_bytes": _peak_resident_bytes(),
        }
        if run.engine.device.type != "cpu":
            figures["peak_device_bytes"] = torch.accelerator.max_memory_allocated()
        of_ranks = run.world.all_gather((figures, [batch.tokens for batch in batches if batch.tokens is not None]))
        largest = {name: max(of_rank[name] for of_rank, _ in of_ranks) for name in figures}
        counts = [count for _, of_rank in of_ranks for count in of_rank]
        return largest, sum(counts) if counts else None


def throughput(seconds: float, samples: int, tokens: int | None, tokens_seen: int | None) -> dict[str, float]:
    """Of one step, over all ranks."""
    figures = {"samples_per_second": samples / seconds}
    if tokens is not None:
        figures["tokens_per_second"] = tokens / seconds
        if tokens_seen is not None:
            figures["tokens_seen"] = tokens_seen
    return figures


def _settled_time() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.current_stream().synchronize()
    return time.perf_counter()


def _peak_resident_bytes() -> int:
    # getrusage would report the launcher's peak if that was higher. Some sandboxed kernels have only the current size.
    status = Path("/proc/self/status").read_text()
    return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s+(\d+) kB", status)), default=0)
