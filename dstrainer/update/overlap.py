"""Run the update behind the next forward pass, in the order in which that needs the weights.

When backward ends, the norm and any overflow are known. So nothing is speculative, and nothing is ever undone.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from dstrainer.update.gradients import GradientSource
from dstrainer.update.weight_gate import WeightGate
from dstrainer.update.window_update import WindowUpdate
from dstrainer.update.worker import UpdateWorker


class BackgroundSeconds(NamedTuple):
    update: float
    ema: float
    # How long the loop has waited for those, and the part of that within the engine's step.
    waited: float
    waited_at_start: float


class Overlap:
    def __init__(self, source: GradientSource) -> None:
        device = source.trained[0].weight.device if source.trained else torch.device("cpu")
        self.worker = UpdateWorker(device)
        self._gate = WeightGate(source.weight_handles(), self.worker.wait_for_weight)
        self._waited_before_start = 0.0
        self._waited_at_start = 0.0

    def start(self, update: WindowUpdate) -> None:
        self._gate.open_all()
        in_order = sorted(update.gradients, key=lambda each: self._gate.place_of(each[0].key))
        keys = [fragment.key for fragment, _ in in_order]
        self._gate.close(keys)
        self._waited_before_start = self.worker.waited_seconds
        run = partial(replace(update, gradients=in_order).run, self.worker.note_written)
        self.worker.submit("update", run, writes=keys)

    def note_published(self) -> None:
        """Call after the engine's step, in which ZeRO-3 waits for the small parameters that it keeps gathered."""
        self._waited_at_start += self.worker.waited_seconds - self._waited_before_start

    def wait_for_weights(self) -> None:
        self.worker.wait_for_weights()
        self._gate.open_all()

    def take_seconds(self) -> BackgroundSeconds:
        """Those since the last call."""
        jobs = self.worker.take_seconds()
        seconds = BackgroundSeconds(jobs["update"], jobs["ema"], self.worker.waited_seconds, self._waited_at_start)
        self.worker.waited_seconds = 0.0
        self._waited_at_start = 0.0
        return seconds

    def close(self) -> None:
        self.worker.close()
        self._gate.open_all()
