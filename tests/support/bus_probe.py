"""A callback that notes what the simulated device counts during a run."""

import contextlib
import gc
import json

import simulated_device
from dstrainer import Callback
from dstrainer.optim import kernel

# By then ZeRO-3 has recorded the order of the modules, and prefetches.
MEASURED_STEP = 4


class BusProbe(Callback):
    """Writes bus-RANK.json: the device's peak at start-up, the pinned memory, and everything in one step."""

    def __init__(self):
        gc.collect()
        simulated_device.reset_peaks()
        self._before = simulated_device.counters()["memory"]
        self._stack = contextlib.ExitStack()

    def on_start(self, trainer):
        self._start_up_peak = simulated_device.counters()["memory"]["device_peak"] - self._before["device"]

    def on_step_end(self, trainer, metrics):
        # So that the trace holds one whole update.
        trainer._run.updater.barrier.wait_for_update()
        if trainer.step == MEASURED_STEP - 1:
            simulated_device.reset_peaks()
            self._events = self._stack.enter_context(simulated_device.trace())
            self._mark_kernel_calls()
        elif trainer.step == MEASURED_STEP:
            self._stack.close()
            memory = simulated_device.counters()["memory"]
            figures = {
                "start_up_peak": self._start_up_peak,
                "step_peak": memory["device_peak"] - self._before["device"],
                "pinned": memory["pinned"] - self._before["pinned"],
                "events": self._events,
            }
            (trainer.output_dir / f"bus-{trainer.rank}.json").write_text(json.dumps(figures))

    def _mark_kernel_calls(self):
        adamw = kernel.adamw

        def marked(segments):
            self._events.append(("kernel", sum(segment.length for segment in segments)))
            adamw(segments)

        kernel.adamw = marked
        self._stack.callback(setattr, kernel, "adamw", adamw)
        sum_of_squares = kernel.sum_of_squares

        def marked_sum(values):
            self._events.append(("norm", len(values)))
            return sum_of_squares(values)

        kernel.sum_of_squares = marked_sum
        self._stack.callback(setattr, kernel, "sum_of_squares", sum_of_squares)
