"""The optimizer that DeepSpeed is given. It updates nothing, and relays each step to ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

# Takes flat tensors of masters that have their gradients, and the norm of the whole gradient. Both are still
# multiplied by the loss scale.
OnStep = Callable[[list[torch.Tensor], float], None]


class RelayOptimizer(torch.optim.Optimizer):
    """Has one group and no state. DeepSpeed puts its flat fp32 masters in the place of the group's parameters."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        # Set for the length of a step. DeepSpeed takes one step as it starts at stage 0, which must change nothing.
        self.on_step: OnStep | None = None
        # DeepSpeed reads this where it steps the relay without a wrapper.
        self.overflow = False
        self._has_wrapper = False
        self._scaled_norm: Any = None

    def take_over_clipping(self, wrapper: Any) -> None:
        """Have DeepSpeed's wrapper only report the norm. The update unscales and clips as it reads the gradient."""

        def note_norm(*arguments: Any) -> None:
            # The norm is the last argument in every stage.
            self._scaled_norm = arguments[-1]

        wrapper.unscale_and_clip_grads = note_norm
        self._has_wrapper = True

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self.on_step is None:
            return
        masters = [master for master in self.param_groups[0]["params"] if master.grad is not None]
        if self._has_wrapper:
            self.on_step(masters, float(self._scaled_norm))
            return
        # At stage 0 in fp32 there is no wrapper, and DeepSpeed neither measures nor checks the gradient.
        norm = torch.nn.utils.get_total_norm([master.grad for master in masters])
        self.overflow = not norm.isfinite()
        if not self.overflow:
            self.on_step(masters, float(norm))

    def relay(self, masters: list[torch.Tensor], scaled_norm: float) -> None:
        """The way in for lean offload, which takes the place of DeepSpeed's step and measures the norm itself."""
        assert self.on_step is not None
        self.on_step(masters, scaled_norm)
