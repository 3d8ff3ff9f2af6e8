"""A started DeepSpeed engine with dstrainer's patches, as the source of the update's gradients.

It knows nothing of who runs the passes: `engine.Engine` does so for a task, and under `script.engine` a user's loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from dstrainer.distributed.host_group import HostGroup
from dstrainer.update.gradients import ReducedGradients
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.fragment_map import FragmentMap
from dstrainer.zero.loss_scaler import LossScaler
from dstrainer.zero.partitions import STAGES
from dstrainer.zero.patches import grad_norm, lean_offload
from dstrainer.zero.patches.leaf_modules import LeafReduction
from dstrainer.zero.patches.reduction_order import OrderedReduction
from dstrainer.zero.patches.start_up import start_engine
from dstrainer.zero.patches.tie_nudges import TieNudges
from dstrainer.zero.pinning import PinnedMemory
from dstrainer.zero.relay import RelayOptimizer


class EngineCore(ABC):
    """Makes fragments of `parameters`, and trains those that need a gradient. All ranks make the same calls.

    `arguments` are further ones for `deepspeed.initialize`.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Mapping[str, nn.Parameter],
        settings: Settings,
        world: HostGroup,
        **arguments: Any,
    ) -> None:
        self._settings = settings
        self._world = world
        self._parameters = parameters
        self._trained_parameters = {key: each for key, each in parameters.items() if each.requires_grad}
        self._relay = RelayOptimizer(list(self._trained_parameters.values()))
        self._pinned = PinnedMemory()
        self._deepspeed = start_engine(module, self._relay, settings, world, self._pinned, **arguments)
        self._stage = STAGES[settings.stage](self._deepspeed.optimizer, world.rank)
        self._fragments = FragmentMap(self._stage, parameters, settings, world)
        # This rank's fragments.
        self.trained = self._fragments.trained
        self.frozen = self._fragments.frozen
        self.loss_scaler = LossScaler(self._stage.loss_scaler, settings.deepspeed["fp16"])

        self._lean = self._take_over_step()
        self._reduction = self._take_over_reduction()

    def step(self, apply: Callable[[ReducedGradients], None], lr: float) -> bool:
        """After a step's last backward pass, hand the gradient to `apply` and publish the new weights.

        Returns False, with neither done, if the gradient is not finite. `lr` is for DeepSpeed's own logs.
        """
        # Read first: DeepSpeed may raise the scale before it hands over this gradient.
        loss_scale = self.loss_scaler.scale
        nudges = TieNudges()

        def on_step(flat_masters: list[torch.Tensor], scaled_norm: float) -> None:
            ready = self._fragments.gradients(flat_masters)
            whole = self._fragments.gradients(self._fragments.by_flat_masters)
            apply(ReducedGradients(ready, whole, scaled_norm, loss_scale))
            if not self._lean:
                nudges.add(
                    each for masters in flat_masters for each, _ in self._fragments.by_flat_masters.get(masters, [])
                )

        self._relay.param_groups[0]["lr"] = lr
        self._relay.on_step = on_step
        is_applied = self._take_step()
        self._relay.on_step = None
        nudges.undo()
        return is_applied

    def weight_handles(self) -> dict[str, torch.Tensor]:
        """For each trained parameter, the tensor through which everything reads this rank's weights."""
        return {key: self._stage.weight_handle(each) for key, each in self._trained_parameters.items()}

    def gradient_buffer_lent(self) -> AbstractContextManager[None]:
        return self._lean.refusing_gradients() if self._lean else nullcontext()

    def publish_weights(self) -> None:
        """Make what has been written to the fragments' weights visible to the forward pass on all ranks."""
        self._stage.publish_weights()

    def refresh_weights(self) -> None:
        """Cast the masters to the weights, and publish those. Call it after writing to the masters."""
        for fragment in self.trained:
            fragment.refresh_weight()
        self.publish_weights()

    @abstractmethod
    def _take_step(self) -> bool:
        """Run the step that ends in the relay, and say whether the gradient was finite."""

    def _begin_backward(self, loss: torch.Tensor | None) -> None:
        """Call before each backward pass, with its loss if that is known."""
        is_last = self._deepspeed.is_gradient_accumulation_boundary()
        if self._reduction:
            self._reduction.begin_backward(loss, is_last=is_last)
        if self._lean:
            self._lean.begin_backward(is_last=is_last)

    def _take_over_step(self) -> lean_offload.LeanOffload | None:
        """Patch DeepSpeed's step so that it ends in the relay with the gradient as it was reduced."""
        settings = self._settings
        wrapper = self._stage.wrapper
        if wrapper is not self._relay:
            self._relay.take_over_clipping(wrapper)
        if settings.is_lean:
            return lean_offload.LeanOffload(self._stage, settings, self._world, self._pinned, self._relay.relay)
        if settings.offloads("optimizer"):
            grad_norm.take_over(wrapper, settings.stage, self._world)
        return None

    def _take_over_reduction(self) -> OrderedReduction | LeafReduction | None:
        """Patch DeepSpeed's reduction so that it is right when ranks use different parameters."""
        wrapper = self._stage.wrapper
        stage = self._settings.stage
        if stage == 3 and wrapper.leaf_parameters:
            return LeafReduction(wrapper)
        # Stage 0 has a fixed order, and a lone lean rank reduces nothing.
        reduces_nothing = self._lean is not None and self._world.size == 1
        if stage in (1, 2) and not reduces_nothing:
            keys = {parameter: key for key, parameter in self._parameters.items()}
            return OrderedReduction(wrapper, keys, self._world)
        return None
