"""Blocking and overlapped updates in turn within one launch, since a shared machine drifts between launches."""

import json
import time
from dataclasses import dataclass
from typing import Any

import torch

from dstrainer import Callback

# Whether the update overlaps, and whether the forward pass keeps to one thread, as a host that launches kernels does.
MODES = [(overlaps, is_serial) for is_serial in (False, True) for overlaps in (True, False)]
# The first of these steps follows another mode's update, and is not counted.
STEPS_IN_TURN = 4
FILE = "alternating.jsonl"


@dataclass
class Alternating(Callback):
    """Writes each counted step's mode and metrics to FILE."""

    warm_up_steps: int = 0

    def on_start(self, trainer: Any) -> None:
        self._updater = trainer._run.updater
        self._overlap = self._updater.overlap
        self._mode = MODES[0]
        self._time_backward(trainer._run.engine)
        threads = torch.get_num_threads()
        model = trainer.networks["model"]
        model.register_forward_pre_hook(lambda *_: torch.set_num_threads(1 if self._mode[1] else threads))
        model.register_forward_hook(lambda *_: torch.set_num_threads(threads))

    def _time_backward(self, engine: Any) -> None:
        """It begins only once the update has let go of the gradient buffer, so none of that wait is in this time."""
        backward = engine.backward

        def timed(loss: torch.Tensor) -> None:
            started = time.perf_counter()
            backward(loss)
            self._backward_seconds = time.perf_counter() - started

        engine.backward = timed

    def on_step_end(self, trainer: Any, metrics: Any) -> None:
        turn, place = divmod(trainer.step - 1 - self.warm_up_steps, STEPS_IN_TURN)
        if turn >= 0 and place:
            with (trainer.output_dir / FILE).open("a") as file:
                rest = {"outside_backward_seconds": metrics["step_seconds"] - self._backward_seconds}
                print(json.dumps([self._mode, {**metrics, **rest}]), file=file)
        if place == STEPS_IN_TURN - 1:
            self._mode = MODES[(turn + 1) % len(MODES)]
            self._updater.barrier.wait()
            self._overlap.wait_for_weights()
            self._overlap.take_seconds()
            self._updater.overlap = self._overlap if self._mode[0] else None

    def on_end(self, trainer: Any) -> None:
        self._updater.overlap = self._overlap


OPTION = "--callbacks+=alternating.Alternating"
