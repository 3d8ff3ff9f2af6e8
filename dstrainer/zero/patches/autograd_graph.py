"""Read from a loss's graph which parameters its backward pass will reach, and when."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class BackwardPlan:
    # The leaf tensors that get a gradient, in the order in which it becomes whole.
    leaves: list[torch.Tensor]
    # Reentrant checkpointing builds its part of the graph only during the backward pass.
    is_complete: bool


def plan_backward(loss: torch.Tensor) -> BackwardPlan:
    # Autograd runs the newest operation first, so a gradient is whole once its oldest use has run.
    oldest_use: dict[torch.Tensor, int] = {}
    is_complete = True
    waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        is_complete = is_complete and type(node).__name__ != "CheckpointFunctionBackward"
        for child, _ in node.next_functions:
            if type(child).__name__ == "AccumulateGrad":
                use = node._sequence_nr()
                oldest_use[child.variable] = min(use, oldest_use.get(child.variable, use))
            elif child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)
    return BackwardPlan(sorted(oldest_use, key=oldest_use.__getitem__, reverse=True), is_complete)
