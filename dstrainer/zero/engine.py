"""A DeepSpeed engine that runs the passes, shards and communicates. The update is not its job.

A gradient's way: `backward` reduces it over the ranks and adds it to this rank's sum. `step` hands that sum, fragment
by fragment, to `update.updater.Updater`, and then publishes the new weights to all ranks.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from dstrainer.api.task import Loss, Task
from dstrainer.distributed.host_group import HostGroup
from dstrainer.tensors.info import TensorInfo
from dstrainer.update.weight_gate import touch_parameters_before_forward
from dstrainer.utils.devices import to_device
from dstrainer.zero import accelerator
from dstrainer.zero.build_networks import build_networks, full_shape, model_size
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.config.validate import refuse_gpu_keys
from dstrainer.zero.engine_core import EngineCore
from dstrainer.zero.networks import Networks
from dstrainer.zero.patches import lean_offload
from dstrainer.zero.patches.call_order import CallOrderCheck

T = TypeVar("T")


class Engine(EngineCore):
    """Builds a task's networks and starts DeepSpeed on them. All ranks make the same calls.

    `on_built` sees the networks as the task has built them, before they are cast to the training precision.
    """

    def __init__(
        self, task: Task, settings: Settings, world: HostGroup, on_built: Callable[[Mapping[str, nn.Module]], None]
    ) -> None:
        self.device = accelerator.device()
        if self.device.type == "cpu":
            refuse_gpu_keys(settings.deepspeed, settings.config.deepspeed)
        if lean_offload.should_return_freed_memory(settings):
            lean_offload.return_freed_memory()

        built = build_networks(task, settings, world)
        on_built(built)
        self.networks = Networks(task, built, settings)
        size = model_size(task, self.networks.module.networks, settings.config)
        settings.fit_to_model(size, world.size, self._free_device_bytes(world))

        super().__init__(self.networks.module, self.networks.parameters, settings, world)
        if self._stage.wrapper is not self._relay:
            # A run of skipped steps is the trainer's to end, with a message.
            self._stage.loss_scaler.raise_error_at_min_scale = False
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
        self._begin_backward(loss)
        self._deepspeed.backward(loss * scale, scale_wrt_gas=False)
        if self._lean:
            self._lean.end_backward()
        if not is_last:
            # Before a step's last micro-batch, this only counts.
            self._deepspeed.step()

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

    def _take_step(self) -> bool:
        # This comes back to the relay: through `LeanOffload.step` under lean offload, and otherwise through
        # DeepSpeed's own step.
        self._deepspeed.step()
        return bool(self._deepspeed.was_step_applied())

    def _free_device_bytes(self, world: HostGroup) -> int | None:
        """The least free memory of any rank's device, since all must gather alike. None on the CPU."""
        if self.device.type == "cpu":
            return None
        return min(world.all_gather(accelerator.free_device_bytes()))

    def _end_forward(self) -> None:
        if self._call_order:
            self._call_order.end_forward()
