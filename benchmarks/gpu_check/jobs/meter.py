"""The clock of every side. It knows nothing of the trainer but its calls of Tensor.backward."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch

from ..watchdog import peak_resident_bytes
from ..workloads import Workload


class Meter:
    """Make it just before the first step. It rewrites figures.json after each, so that a killed run leaves its own."""

    def __init__(self, folder: Path, workload: Workload) -> None:
        self._file = folder / "figures.json"
        self._micro_batches = workload.accumulation
        self._ballast_bytes = workload.ballast_bytes
        self._figures: dict[str, Any] = {"losses": [], "step_seconds": [], "update_seconds": []}
        self._backward_passes = 0
        self._backward_ended = 0.0

        backward = torch.Tensor.backward

        def timed_backward(*arguments: Any, **keywords: Any) -> None:
            backward(*arguments, **keywords)
            self._end_backward()

        torch.Tensor.backward = timed_backward
        torch.accelerator.synchronize()
        self._step_started = time.perf_counter()

    def _end_backward(self) -> None:
        self._backward_passes += 1
        if self._backward_passes == self._micro_batches:
            # Only the computing stream: copies that are still under way on others are part of the update.
            torch.accelerator.current_stream().synchronize()
            self._backward_ended = time.perf_counter()

    def end_step(self, loss: float, **logged_seconds: float) -> None:
        """`logged_seconds` are dstrainer's own times for its update, by their names in its log."""
        torch.accelerator.synchronize()
        now = time.perf_counter()
        if self._backward_passes != self._micro_batches:
            raise RuntimeError(f"The step made {self._backward_passes} backward passes, not {self._micro_batches}.")
        self._figures["losses"].append(loss)
        self._figures["step_seconds"].append(now - self._step_started)
        # A wait for an overlapped update falls into the forward pass, where this clock does not see it.
        waited = logged_seconds.get("optimizer_wait_seconds", 0.0)
        self._figures["update_seconds"].append(max(now - self._backward_ended, waited))
        for name, seconds in logged_seconds.items():
            self._figures.setdefault(name, []).append(seconds)
        self._figures["host_peak_bytes"] = peak_resident_bytes(os.getpid())
        self._figures["device_peak_bytes"] = torch.accelerator.max_memory_allocated() - self._ballast_bytes
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps(self._figures))
        partial.replace(self._file)
        self._backward_passes = 0
        # Not a later time: Reflow's threads are at work meanwhile.
        self._step_started = now
