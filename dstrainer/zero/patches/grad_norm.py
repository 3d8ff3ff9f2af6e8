"""The norm of an offloaded gradient.

DeepSpeed copies each parameter's gradient to fp64 to take its norm, which for an embedding is a large temporary. It
then reads the norms one by one, and waits for the device at each.

We widen a window at a time, and read the sum once. Lean offload has the host kernel take the sum of squares instead,
and uses only `norm_over_ranks`.
"""

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.utils import get_norm_dtype

from dstrainer.distributed.host_group import HostGroup


def window_size(*, on_cpu: bool) -> int:
    """How many elements are widened at once: on a CPU, what stays in the cache; on a GPU, what is worth a launch."""
    return 1 << 16 if on_cpu else 1 << 24


def gradient_norm(gradient: torch.Tensor) -> torch.Tensor:
    """The 2-norm in DeepSpeed's norm dtype, on the gradient's device."""
    windows = gradient.detach().view(-1).split(window_size(on_cpu=gradient.is_cpu))
    # One buffer for all windows: a new one for each fragments the heap by as much as the widening would take.
    buffer = torch.empty_like(windows[0], dtype=get_norm_dtype())
    norms = buffer.new_empty(len(windows))
    for window, norm in zip(windows, norms, strict=True):
        widened = buffer[: len(window)].copy_(window)
        torch.linalg.vector_norm(widened, out=norm)
    return norms.norm()


def norm_over_ranks(sum_of_squares: float, stage: int, world: HostGroup) -> torch.Tensor:
    """The norm of one flat group of parameters, from this rank's part of it. Call on all ranks.

    It is rounded where each stage of DeepSpeed rounds it, so that a run is clipped alike whichever takes the norm.
    """
    total = torch.tensor(sum_of_squares, dtype=torch.float32)
    dist.all_reduce(total, group=world.group)
    if stage == 3:
        return total.sqrt()
    return torch.tensor(total.item() ** 0.5, dtype=torch.float32)


def take_over(wrapper: Any, stage: int, world: HostGroup) -> None:
    """Replace the norm methods of a started ZeRO optimizer whose offload is not lean."""

    def group_norm(parameters: list[torch.Tensor]) -> torch.Tensor:
        recorded = wrapper.norm_for_param_grads
        param_ids = [wrapper.get_param_id(parameter) for parameter in parameters]
        norms = [recorded[param_id] for param_id in param_ids if param_id in recorded]
        # This read is also what makes the update wait for the downloads that DeepSpeed has queued before it.
        sum_of_squares = torch.stack(norms).square().sum().item() if norms else 0.0
        return norm_over_ranks(sum_of_squares, stage, world)

    def record_norm(parameter: torch.Tensor) -> None:
        param_id = wrapper.get_param_id(parameter)
        gradient = wrapper.get_param_gradient_attribute(parameter)
        if gradient is None:
            gradient = parameter.grad
        _, start, _, length = wrapper.grad_position[param_id]
        wrapper.norm_for_param_grads[param_id] = gradient_norm(gradient.view(-1).narrow(0, start, length))

    wrapper.complete_grad_norm_calculation_for_cpu_offload = group_norm
    if stage == 3:
        wrapper._constant_buffered_norm2 = gradient_norm
    else:
        wrapper.set_norm_for_param_grad_in_gpu = record_norm
