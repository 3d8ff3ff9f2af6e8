"""The norm of an offloaded gradient, without DeepSpeed's fp64 copy and wait for the device at each tensor."""

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.utils import get_norm_dtype

from dstrainer.distributed.host_group import HostGroup


def window(*, on_cpu: bool) -> int:
    """On a CPU, one that stays in the cache; on a GPU, one that is worth a launch."""
    return 1 << 16 if on_cpu else 1 << 24


def gradient_norm(gradient: torch.Tensor) -> torch.Tensor:
    parts = gradient.detach().view(-1).split(window(on_cpu=gradient.is_cpu))
    # One buffer for all windows: a new one for each fragments the heap by as much as the widening would take.
    widened = torch.empty_like(parts[0], dtype=get_norm_dtype())
    of_parts = widened.new_empty(len(parts))
    for part, norm in zip(parts, of_parts, strict=True):
        torch.linalg.vector_norm(widened[: len(part)].copy_(part), out=norm)
    return of_parts.norm()


def over_ranks(sum_of_squares: float, stage: int, world: HostGroup) -> torch.Tensor:
    """The norm of one flat group of parameters, from this rank's part of it.

    It is rounded where each stage of DeepSpeed rounds it, so that a run is clipped alike whichever takes the norm.
    """
    total = torch.tensor(sum_of_squares, dtype=torch.float32)
    dist.all_reduce(total, group=world.group)
    return total.sqrt() if stage == 3 else torch.tensor(total.item() ** 0.5, dtype=torch.float32)


def take_over(wrapper: Any, stage: int, world: HostGroup) -> None:
    """For offload that is not lean."""

    def norm_of_group(parameters: list[torch.Tensor]) -> torch.Tensor:
        noted = wrapper.norm_for_param_grads
        own = [noted[number] for number in map(wrapper.get_param_id, parameters) if number in noted]
        return over_ranks(torch.stack(own).square().sum().item() if own else 0.0, stage, world)

    def note_norm(parameter: torch.Tensor) -> None:
        number, gradient = wrapper.get_param_id(parameter), wrapper.get_param_gradient_attribute(parameter)
        _, start, _, length = wrapper.grad_position[number]
        whole = parameter.grad if gradient is None else gradient
        wrapper.norm_for_param_grads[number] = gradient_norm(whole.view(-1).narrow(0, start, length))  # type: ignore[union-attr]

    wrapper.complete_grad_norm_calculation_for_cpu_offload = norm_of_group
    if stage == 3:
        wrapper._constant_buffered_norm2 = gradient_norm
    else:
        wrapper.set_norm_for_param_grad_in_gpu = note_norm
