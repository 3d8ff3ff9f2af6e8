"""A step's times, memory and throughput."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dstrainer.update.overlap import Overlap
from dstrainer.utils.host_memory import peak_resident_bytes


class StepTimer:
    """Times one step, from the moment that it is made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started = time.perf_counter()
        self._seconds = {"data": 0.0, "optimizer": 0.0, "ema": 0.0}
        # Each block that the device has timed, with the events before and after it.
        self._device_spans: list[tuple[str, torch.Event, torch.Event]] = []

    @contextmanager
    def on_host(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        with torch.profiler.record_function(phase):
            yield
        self._seconds[phase] += time.perf_counter() - started

    @contextmanager
    def on_device(self, phase: str) -> Iterator[None]:
        """Time from when the device has done the earlier work until it has done the block's, without waiting for it."""
        if self._device.type == "cpu":
            with self.on_host(phase):
                yield
            return
        start = self._record_event()
        with torch.profiler.record_function(phase):
            yield
        self._device_spans.append((phase, start, self._record_event()))

    def read(self) -> dict[str, float]:
        """This rank's figures, under their names in the log."""
        seconds = dict(self._seconds)
        for phase, start, end in self._device_spans:
            # Reading the loss has usually waited for it already.
            if not end.query():
                end.synchronize()
            seconds[phase] += start.elapsed_time(end) / 1000
        figures = {"step_seconds": time.perf_counter() - self._started}
        figures |= {f"{phase}_seconds": value for phase, value in seconds.items()}
        return figures

    def _record_event(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream())
        return event


def with_background_seconds(figures: dict[str, float], overlap: Overlap | None) -> dict[str, float]:
    """Tell the update's time from the time that the step has waited for it.

    An overlapped update counts in the step during which it ends, which is the one after its own.
    """
    blocked = figures["optimizer_seconds"]
    if overlap is None:
        return figures | {"optimizer_wait_seconds": blocked}
    spent = overlap.take_seconds()
    return figures | {
        "optimizer_seconds": max(0.0, blocked - spent.waited_at_start) + spent.update,
        "optimizer_wait_seconds": blocked + spent.waited - spent.waited_at_start,
        "ema_seconds": figures["ema_seconds"] + spent.ema,
    }


def peak_memory(device: torch.device) -> dict[str, float]:
    """This rank's peaks since it started, under their names in the log."""
    peaks: dict[str, float] = {"peak_host_bytes": peak_resident_bytes()}
    if device.type != "cpu":
        peaks["peak_device_bytes"] = torch.accelerator.max_memory_allocated()
    return peaks


def throughput(seconds: float, samples: int, tokens: int | None, tokens_seen: int | None) -> dict[str, float]:
    """The throughput of one step, over all ranks."""
    figures = {"samples_per_second": samples / seconds}
    if tokens is not None:
        figures["tokens_per_second"] = tokens / seconds
        if tokens_seen is not None:
            figures["tokens_seen"] = tokens_seen
    return figures
