"""Warn when the EMA slows the run down."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from dstrainer.api.callback import Callback, TrainerView

logger = logging.getLogger(__name__)

_TOLERATED_SHARE = 0.1
_UPDATES_MEASURED = 3


@dataclass
class EmaCost(Callback):
    """Compares the EMA's time with the steps' over a few EMA updates at a time, and warns once."""

    _steps: int = 0
    _ema_seconds: float = 0.0
    _step_seconds: float = 0.0
    _warned: bool = False

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        self._steps += 1
        waited = metrics["optimizer_wait_seconds"]
        is_hidden = waited != metrics["optimizer_seconds"]
        # Behind the forward pass, it costs no more than the step has waited.
        self._ema_seconds += min(metrics["ema_seconds"], waited) if is_hidden else metrics["ema_seconds"]
        self._step_seconds += metrics["step_seconds"]
        if self._warned or self._steps % (_UPDATES_MEASURED * trainer.config.ema.every):
            return
        share = self._ema_seconds / self._step_seconds
        self._ema_seconds = 0.0
        self._step_seconds = 0.0
        if share > _TOLERATED_SHARE:
            self._warned = True
            logger.warning(
                "EMA takes %.0f%% of the step time. Raise --ema.every, or use --ema.placement sharded.",
                100 * share,
            )
