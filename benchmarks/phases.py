"""A callback that measures the peak memory of each phase of a run, and the memory of its loader workers."""

import json
import multiprocessing
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from dstrainer import Callback, Trainer
from large_llama import peak_resident_bytes

OPTION = "--callbacks+=phases.Phases"


class Phases(Callback):
    def on_start(self, trainer: Trainer) -> None:
        self._peaks: dict[str, int] = {}
        self._workers = 0
        self._end_phase("start")

    def on_step_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        self._end_phase(f"step {trainer.step}")
        self._workers = sum(_proportional_bytes(child.pid) for child in multiprocessing.active_children())

    def on_log(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        if "val_loss" in record:
            self._end_phase("validation")

    def on_end(self, trainer: Trainer) -> None:
        self._end_phase("end")
        (trainer.output_dir / f"phases-{trainer.rank}.json").write_text(json.dumps([self._peaks, self._workers]))

    def _end_phase(self, name: str) -> None:
        self._peaks[name] = peak_resident_bytes()
        # This resets the high-water mark.
        Path("/proc/self/clear_refs").write_text("5")


class HostAtRest(Callback):
    """Logs the resident memory that is not the simulated device's, once a step's update and copies have ended."""

    def on_step_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        trainer._run.updater.barrier.wait()
        torch.accelerator.synchronize()
        trainer.log({"host_bytes": psutil.Process().memory_info().rss - torch.accelerator.memory_allocated()})


def read_phases(run: Path) -> tuple[dict[str, int], int]:
    """The fullest rank's peak in each phase, and the PSS of all workers."""
    ranks = [json.loads(file.read_text()) for file in run.glob("phases-*.json")]
    return {name: max(peaks[name] for peaks, _ in ranks) for name in ranks[0][0]}, sum(size for _, size in ranks)


def _proportional_bytes(process: int | None) -> int:
    return 1024 * int(re.findall(r"Pss:\s+(\d+)", Path(f"/proc/{process}/smaps_rollup").read_text())[0])
