"""Read from a loss's autograd graph which parameters its backward pass will reach, and in which order.

DeepSpeed learns of a gradient only when it arrives, so it cannot tell a late one from one that will never come.
`reduction_order` and `leaf_modules` need to know that before the pass begins.
"""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class BackwardPlan:
    """What a backward pass will compute."""

    # The leaf tensors that get a gradient, in the order in which their gradients are finished.
    leaves: list[torch.Tensor]
    # False under reentrant checkpointing, which builds its part of the graph only during the backward pass.
    is_complete: bool


def plan_backward(loss: torch.Tensor | None) -> BackwardPlan:
    """Walk the graph of `loss` without running it. It is None where a script calls autograd itself."""
    if loss is None:
        return BackwardPlan([], is_complete=False)
    # Autograd runs the newest operation first, so a gradient is finished once its oldest use has run.
    oldest_use: dict[torch.Tensor, int] = {}
    is_complete = True
    stack: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(stack)
    while stack:
        node = stack.pop()
        if type(node).__name__ == "CheckpointFunctionBackward":
            is_complete = False
        for child, _ in node.next_functions:
            if type(child).__name__ == "AccumulateGrad":
                use = node._sequence_nr()
                oldest_use[child.variable] = min(use, oldest_use.get(child.variable, use))
            elif child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    leaves = sorted(oldest_use, key=oldest_use.__getitem__, reverse=True)
    return BackwardPlan(leaves, is_complete)
