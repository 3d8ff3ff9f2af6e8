"""A DeepSpeed engine that runs the passes, shards and communicates. The update is not its job.

A gradient's way: `backward` reduces it over the ranks and adds it to this rank's sum. `step` hands that sum, fragment
by fragment, to `update.updater.Updater`, and then publishes the new weights to all ranks.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from dstrainer.api.task import Loss, Task
from dstrainer.distributed.host_group import HostGroup
from dstrainer.tensors.info import TensorInfo
from dstrainer.update.gradients import ReducedGradients
from dstrainer.update.weight_gate import touch_parameters_before_forward
from dstrainer.utils.devices import to_device
from dstrainer.zero import accelerator
from dstrainer.zero.build_networks import build_networks, full_shape, model_size
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.config.validate import refuse_gpu_keys
from dstrainer.zero.fragment_map import FragmentMap
from dstrainer.zero.loss_scaler import LossScaler
from dstrainer.zero.networks import Networks
from dstrainer.zero.partitions import STAGES
from dstrainer.zero.patches import grad_norm, lean_offload
from dstrainer.zero.patches.call_order import CallOrderCheck
from dstrainer.zero.patches.leaf_modules import LeafReduction
from dstrainer.zero.patches.reduction_order import OrderedReduction
from dstrainer.zero.patches.start_up import start_engine
from dstrainer.zero.patches.tie_nudges import TieNudges
from dstrainer.zero.pinning import PinnedMemory
from dstrainer.zero.relay import RelayOptimizer

T = TypeVar("T")


class Engine:
    """Builds a task's networks and starts DeepSpeed on them. All ranks make the same calls.

    `on_built` sees the networks as the task has built them, before they are cast to the training precision.
    """

    def __init__(
        self, task: Task, settings: Settings, world: HostGroup, on_built: Callable[[Mapping[str, nn.Module]], None]
    ) -> None:
        self._settings = settings
        self._world = world
        self.device = accelerator.device()
        if self.device.type == "cpu":
            refuse_gpu_keys(settings.deepspeed, settings.config.deepspeed)
        if lean_offload.should_return_freed_memory(settings):
            lean_offload.return_freed_memory()

        built = build_networks(task, settings, world)
        on_built(built)
        self.networks = Networks(task, built, settings)
        size = model_size(task, self.networks.module.networks, settings.config)
        settings.fit_to_model(size, world.size, self._free_device_bytes())

        self._relay = RelayOptimizer(list(self.networks.trained_parameters.values()))
        self._pinned = PinnedMemory()
        self._deepspeed = start_engine(self.networks.module, self._relay, settings, world, self._pinned)
        self._stage = STAGES[settings.stage](self._deepspeed.optimizer, world.rank)
        self._fragments = FragmentMap(self._stage, self.networks.parameters, settings, world)
        # This rank's fragments.
        self.trained = self._fragments.trained
        self.frozen = self._fragments.frozen
        self.loss_scaler = LossScaler(self._stage.loss_scaler, settings.deepspeed["fp16"])

        self._lean = self._take_over_step()
        self._reduction = self._take_over_reduction()
        self._call_order: CallOrderCheck | None = None
        if settings.stage == 3 and world.size > 1:
            self._call_order = CallOrderCheck(self._stage.wrapper, self.networks.module)
        if settings.stage < 3 and settings.update_options(world.size).overlaps:
            touch_parameters_before_forward(self.networks.module)

    def forward(self, batch: Any) -> Loss:
        """The task's loss on one micro-batch."""
        total = self._deepspeed(to_device(batch, self.device))
        self._end_forward()
        return Loss(total, self.networks.module.last_metrics)

    def call(self, function: Callable[[Mapping[str, nn.Module]], T]) -> T:
        """Run `function(networks)` as a forward pass, so that ZeRO-3 gathers the weights that it uses."""
        results: list[T] = []
        self._deepspeed(None, lambda networks: results.append(function(networks)))
        self._end_forward()
        return results[0]

    def backward(self, loss: torch.Tensor) -> None:
        """Add one micro-batch's gradient to the step's, which is averaged over the ranks."""
        # At stage 0 DeepSpeed leaves the scaling to its caller.
        scale = self.loss_scaler.scale if self._settings.stage == 0 else 1.0
        is_last = self._deepspeed.is_gradient_accumulation_boundary()
        if self._reduction:
            self._reduction.begin_backward(loss, is_last=is_last)
        if self._lean:
            self._lean.begin_backward(is_last=is_last)
        self._deepspeed.backward(loss * scale, scale_wrt_gas=False)
        if self._lean:
            self._lean.end_backward()
        if not is_last:
            # Before a step's last micro-batch, this only counts.
            self._deepspeed.step()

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
        # This comes back to `on_step`, through `LeanOffload._step` and `RelayOptimizer.relay` under lean offload, and
        # otherwise through DeepSpeed's own step and `RelayOptimizer.step`.
        self._deepspeed.step()
        self._relay.on_step = None
        nudges.undo()
        return bool(self._deepspeed.was_step_applied())

    def weight_handles(self) -> dict[str, torch.Tensor]:
        """For each trained parameter, the tensor through which everything reads this rank's weights."""
        return {key: self._stage.weight_handle(each) for key, each in self.networks.trained_parameters.items()}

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

    def describe_tensors(self) -> dict[str, TensorInfo]:
        """Every parameter and buffer, whether or not this rank holds any of it."""
        tensors = {}
        for key, parameter in self.networks.parameters.items():
            shape = full_shape(parameter)
            aliases = self.networks.aliases[key]
            if parameter.requires_grad:
                tensors[key] = TensorInfo(shape, torch.float32, "trained", aliases)
            else:
                _, local = self._stage.local_range(parameter)
                tensors[key] = TensorInfo(shape, local.dtype, "frozen", aliases)
        for key, (buffer, aliases) in self.networks.module.keyed_buffers().items():
            tensors[key] = TensorInfo(tuple(buffer.shape), buffer.dtype, "buffer", aliases)
        return tensors

    def close(self) -> None:
        if self._call_order:
            self._call_order.close()
        self._deepspeed.destroy()
        self._pinned.release()

    def _free_device_bytes(self) -> int | None:
        """The least free memory of any rank's device, since all must gather alike. None on the CPU."""
        if self.device.type == "cpu":
            return None
        return min(self._world.all_gather(accelerator.free_device_bytes()))

    def _take_over_step(self) -> lean_offload.LeanOffload | None:
        """Patch DeepSpeed's step so that it ends in the relay with the gradient as it was reduced."""
        settings = self._settings
        wrapper = self._stage.wrapper
        if wrapper is not self._relay:
            self._relay.take_over_clipping(wrapper)
            # A run of skipped steps is the trainer's to end, with a message.
            self._stage.loss_scaler.raise_error_at_min_scale = False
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
            keys = {parameter: key for key, parameter in self.networks.parameters.items()}
            return OrderedReduction(wrapper, keys, self._world)
        return None

    def _end_forward(self) -> None:
        if self._call_order:
            self._call_order.end_forward()
