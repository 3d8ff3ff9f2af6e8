"""Under ZeRO-1 and 2, reduce the gradients in one order on all ranks.

DeepSpeed fills its buckets as gradients appear, so ranks that use different parameters would sum unrelated ones. Here
the ranks agree on an order before each backward pass. A gradient waits only for those before it that this rank will
still compute, and a rank gives zeros for what it does not use.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.zero.patches.autograd_graph import plan_backward

_UNUSED = -1.0


class OrderedReduction:
    """Stands between the gradient hooks of a started DeepSpeed optimizer and its buckets."""

    def __init__(self, wrapper: Any, keys: Mapping[Any, str], world: HostGroup) -> None:
        self._wrapper = wrapper
        self._keys = keys
        self._world = world
        self._parameters: list[Any] = list(wrapper.bit16_groups[0])
        # The agreed order, as far as it is not in a bucket yet.
        self._queue: deque[Any] = deque()
        # The gradients that this rank's backward pass is still to compute.
        self._awaited: set[Any] = set()
        self._reduced: set[Any] = set()
        self._finish_reduction = wrapper.overlapping_partition_gradients_reduce_epilogue
        wrapper.reduce_ready_partitions_and_remove_grads = self._on_gradient
        wrapper.overlapping_partition_gradients_reduce_epilogue = self._end_backward

    def begin_backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        """Call on all ranks. ZeRO-1 reduces only in a step's last micro-batch."""
        if not (is_last or self._wrapper.partition_gradients):
            return
        plan = plan_backward(loss)
        trained = dict.fromkeys(parameter for parameter in reversed(self._parameters) if parameter.requires_grad)
        coming = [leaf for leaf in plan.leaves if leaf in trained] if plan.is_complete else list(trained)
        self._awaited = set(coming)
        accumulated = [each for each in trained if each not in self._awaited and self._has_gradient(each)]
        self._queue = self._agree_on_order([*accumulated, *coming])

    def _agree_on_order(self, own: list[Any]) -> deque[Any]:
        """What any rank uses, each at the latest point of the pass at which a rank has it."""
        own_points = {parameter: (place + 1) / len(own) for place, parameter in enumerate(own)}
        points = torch.tensor([own_points.get(each, _UNUSED) for each in self._parameters], dtype=torch.float64)
        dist.all_reduce(points, dist.ReduceOp.MAX, self._world.group)
        used = [(point, number) for number, point in enumerate(points.tolist()) if point != _UNUSED]
        return deque(self._parameters[number] for _, number in sorted(used))

    def _on_gradient(self, parameter: Any, group: int) -> None:
        if not (self._wrapper.partition_gradients or self._wrapper.overlap_comm):
            # ZeRO-1 then comes here only after the pass, just before it ends it.
            return
        if parameter in self._reduced:
            raise UserError(
                f"{self._keys[parameter]} got a gradient after it had been reduced, from a backward pass within the "
                "backward pass. Checkpoint with use_reentrant=False, or use --deepspeed zero0."
            )
        # A module that computes in tiles says when its gradient is whole.
        if getattr(parameter, "ds_grad_is_ready", True):
            self._awaited.discard(parameter)
        while self._queue and self._queue[0] not in self._awaited:
            self._reduce(self._queue.popleft())

    def _end_backward(self) -> None:
        while self._queue:
            self._reduce(self._queue.popleft())
        # A custom autograd function may have made gradients that the graph did not show.
        if rest := [each for each in self._parameters if each.requires_grad and each not in self._reduced]:
            for parameter in self._agree_on_order([each for each in rest if self._has_gradient(each)]):
                self._reduce(parameter)
        self._reduced.clear()
        self._wrapper.setup_buckets()
        self._finish_reduction()

    def _has_gradient(self, parameter: Any) -> bool:
        return self._wrapper.get_gradient_for_reduction(parameter) is not None

    def _reduce(self, parameter: Any) -> None:
        wrapper = self._wrapper
        if not self._has_gradient(parameter):
            parameter.grad = torch.zeros_like(parameter)
            if wrapper.use_grad_accum_attribute:
                wrapper._fill_param_grad_accum_attribute(parameter)
        self._reduced.add(parameter)
        wrapper.setup_buckets()
        wrapper.reduce_independent_p_g_buckets_and_remove_grads(parameter, 0)
