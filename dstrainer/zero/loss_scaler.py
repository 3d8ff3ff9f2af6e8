"""Read and restore DeepSpeed's fp16 loss scale."""

from collections.abc import Mapping
from typing import Any

from dstrainer.zero.config.read import Json

_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class LossScaler:
    """A view of DeepSpeed's scaler, given with the config's `fp16` block. In other precisions the scale is 1."""

    def __init__(self, scaler: Any, fp16: Json) -> None:
        self._scaler = scaler
        self._is_dynamic = bool(fp16["enabled"]) and not float(fp16.get("loss_scale", 0))
        self._lowest_scale = fp16.get("min_loss_scale", 1)

    @property
    def scale(self) -> float:
        return float(getattr(self._scaler, "cur_scale", 1.0))

    @property
    def can_lower(self) -> bool:
        """Whether an overflow would lower the scale, so that the batch is worth another try."""
        return self._is_dynamic and self.scale > float(self._lowest_scale)

    def state_dict(self) -> dict[str, float]:
        if not self._is_dynamic:
            return {}
        return {name: getattr(self._scaler, name) for name in _STATE}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        # A run without a dynamic scale has nothing to hand on.
        if self._is_dynamic and state.keys() >= set(_STATE):
            for name in _STATE:
                setattr(self._scaler, name, state[name])
