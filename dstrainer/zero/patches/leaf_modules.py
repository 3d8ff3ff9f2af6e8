"""Under ZeRO-3, reduce a leaf module's gradients only once they are complete.

A leaf module is one that ZeRO-3 gathers whole, so that the ranks may take different paths within it. DeepSpeed reduces
all of its gradients from one hook on the module. That hook comes too early if no input needs a gradient or a weight is
used outside the module too, and never if the module returns a mapping.

We read from the autograd graph which gradients are coming. The module's hook reduces them only if all have arrived, and
otherwise the end of the backward pass does. A rank gives zeros for a parameter that it did not use.
"""

from typing import Any

import torch

from dstrainer.zero.patches.autograd_graph import plan_backward


class LeafReduction:
    """Replaces the leaf module hooks of a started ZeRO-3 optimizer."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        # The leaf modules that this backward pass has not reduced yet, with their parameters.
        self._unreduced: dict[Any, list[Any]] = {}
        # The gradients that this rank's backward pass is still to compute.
        self._awaited: set[Any] = set()
        # Under reentrant checkpointing no rank can tell when a module's gradients are complete.
        self._defer_to_end = False
        for hook in wrapper._leaf_module_hooks:
            hook.remove()
        for module, parameters in wrapper.leaf_parameters.items():
            wrapper._leaf_module_hooks.append(module.register_full_backward_hook(self._after_module))
            for parameter in parameters:
                wrapper._leaf_module_hooks.append(parameter.register_post_accumulate_grad_hook(self._on_gradient))
        self._finish_reduction = wrapper.overlapping_partition_gradients_reduce_epilogue
        wrapper.overlapping_partition_gradients_reduce_epilogue = self._end_backward

    def begin_backward(self, loss: torch.Tensor | None, *, is_last: bool) -> None:
        """Call before each backward pass. `is_last` has no effect: ZeRO-3 reduces in every micro-batch."""
        self._unreduced = dict(self._wrapper.leaf_parameters)
        plan = plan_backward(loss)
        self._awaited = set(plan.leaves)
        self._defer_to_end = not plan.is_complete

    def _on_gradient(self, parameter: Any) -> None:
        self._awaited.discard(parameter)

    def _after_module(self, module: Any, *gradients: Any) -> None:
        if self._defer_to_end or module not in self._unreduced:
            return
        if self._awaited.isdisjoint(self._unreduced[module]):
            self._reduce(module)

    def _end_backward(self) -> None:
        for module in list(self._unreduced):
            self._reduce(module)
        self._finish_reduction()

    def _reduce(self, module: Any) -> None:
        """Hand the module's gradients to DeepSpeed's bucket."""
        for parameter in self._unreduced.pop(module):
            if not parameter.requires_grad:
                continue
            if parameter.grad is None:
                # The weight may be in shards again, and torch takes only a gradient of its present shape.
                parameter.grad = torch.empty_like(parameter)
                parameter.grad.data = parameter.new_zeros(parameter.ds_shape)
            self._wrapper.reduce_ready_partitions_and_remove_grads(parameter)
