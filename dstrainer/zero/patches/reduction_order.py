"""Under ZeRO-1 and 2, reduce the gradients in the same order on all ranks.

DeepSpeed fills its buckets in the order in which gradients appear, and reduces each bucket as one flat tensor. Ranks
that use different parameters, as with routed experts or LayerDrop, would sum unrelated gradients.

We have the ranks agree on an order before each backward pass, from their autograd graphs. A gradient waits only for
those before it that this rank will still compute, and a rank gives zeros for what it does not use. A fixed order would
be simpler, but would hold gradients back on the device.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.zero.patches.autograd_graph import plan_backward

# The position of a parameter that a rank does not use. It is below every real one.
_UNUSED = -1.0


class OrderedReduction:
    """A queue between the gradient hooks of a started ZeRO-1 or 2 optimizer and its buckets."""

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

    def begin_backward(self, loss: torch.Tensor | None, *, is_last: bool) -> None:
        """Agree on the order of this backward pass. Call on all ranks."""
        # ZeRO-1 reduces only in a step's last micro-batch.
        if not (is_last or self._wrapper.partition_gradients):
            return
        plan = plan_backward(loss)
        trained = dict.fromkeys(parameter for parameter in reversed(self._parameters) if parameter.requires_grad)
        # Where the graph does not show everything, any trained parameter may get a gradient.
        coming = list(trained)
        if plan.is_complete:
            coming = [leaf for leaf in plan.leaves if leaf in trained]
        self._awaited = set(coming)
        # What only earlier micro-batches have used is ready now, and goes first.
        unused = [parameter for parameter in trained if parameter not in self._awaited]
        accumulated = [parameter for parameter in unused if self._has_gradient(parameter)]
        self._queue = self._agree_on_order([*accumulated, *coming])

    def _agree_on_order(self, own_order: list[Any]) -> deque[Any]:
        """Merge the ranks' orders into one that has every parameter that any rank uses.

        A parameter's position is the fraction of a rank's pass after which it has the gradient. The latest counts.
        """
        own_positions = {parameter: (index + 1) / len(own_order) for index, parameter in enumerate(own_order)}
        values = [own_positions.get(parameter, _UNUSED) for parameter in self._parameters]
        positions = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(positions, dist.ReduceOp.MAX, self._world.group)
        used = [(position, index) for index, position in enumerate(positions.tolist()) if position != _UNUSED]
        return deque(self._parameters[index] for _, index in sorted(used))

    def _on_gradient(self, parameter: Any, group: int) -> None:
        """Note that a gradient has arrived, and reduce those at the head of the queue that are ready."""
        if not (self._wrapper.partition_gradients or self._wrapper.overlap_comm):
            # Without overlap, ZeRO-1 calls this only after the pass, just before `_end_backward`.
            return
        if parameter in self._reduced:
            raise UserError(
                f"{self._keys[parameter]} got a gradient after it had been reduced, from a backward pass within the "
                "backward pass. Checkpoint with use_reentrant=False, or train without ZeRO, at stage 0."
            )
        # A module that computes in tiles says when its gradient is complete.
        if getattr(parameter, "ds_grad_is_ready", True):
            self._awaited.discard(parameter)
        while self._queue and self._queue[0] not in self._awaited:
            self._reduce(self._queue.popleft())

    def _end_backward(self) -> None:
        """Reduce what is left, and then let DeepSpeed flush its last bucket."""
        while self._queue:
            self._reduce(self._queue.popleft())
        # A custom autograd function may have made gradients that the graph did not show.
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        unreduced = [parameter for parameter in trained if parameter not in self._reduced]
        if unreduced:
            unforeseen = [parameter for parameter in unreduced if self._has_gradient(parameter)]
            for parameter in self._agree_on_order(unforeseen):
                self._reduce(parameter)
        self._reduced.clear()
        self._wrapper.setup_buckets()
        self._finish_reduction()

    def _has_gradient(self, parameter: Any) -> bool:
        return self._wrapper.get_gradient_for_reduction(parameter) is not None

    def _reduce(self, parameter: Any) -> None:
        """Put the parameter's gradient, or zeros, into DeepSpeed's bucket, which is reduced when it is full."""
        wrapper = self._wrapper
        if not self._has_gradient(parameter):
            parameter.grad = torch.zeros_like(parameter)
            if wrapper.use_grad_accum_attribute:
                wrapper._fill_param_grad_accum_attribute(parameter)
        self._reduced.add(parameter)
        wrapper.setup_buckets()
        wrapper.reduce_independent_p_g_buckets_and_remove_grads(parameter, 0)
