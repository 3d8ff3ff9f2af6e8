"""Start DeepSpeed's engine without the copies and buffers that would make start-up the memory peak.

`deepspeed.initialize` flattens the weights into a second copy, clones them on their way to the fp32 masters, allocates
gradient buffers that lean offload never uses, and pins through torch, which rounds each size up to a power of two.

Freeing those afterwards is too late, so we replace the methods that allocate them while the engine is being made, and
then put them back. For lean offload this also allocates the host gradient buffer, as the masters' `grad`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any

import torch

# By name, since `deepspeed.initialize` may be ours by the time that it is called.
from deepspeed import initialize
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import nn

from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.utils.replacing import replaced
from dstrainer.zero import accelerator
from dstrainer.zero.build_networks import limit_concurrent_ranks
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.pinning import PinnedMemory

# A copy from a device that changes the dtype passes through a temporary of its own length.
_CAST_WINDOW = 1 << 24

# An object, the name of one of its attributes, and what takes its place.
Replacement = tuple[Any, str, Any]
# Takes flat weights, and the device for their masters.
MakeMasters = Callable[[torch.Tensor, Any], torch.Tensor]


def start_engine(
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    settings: Settings,
    world: HostGroup,
    memory: PinnedMemory,
    **arguments: Any,
) -> Any:
    """Call `deepspeed.initialize` with the replacements for the run's ZeRO stage, and return its engine."""
    replacements: list[Replacement] = []
    if accelerator.device().type != "cpu":
        replacements.append((get_accelerator(), "pin_memory", partial(_pin, memory)))
    make_masters = _stand_in if settings.update_options(world.size).owns_masters else _fp32_copy
    if settings.stage == 3:
        replacements += _zero3_replacements(settings, memory, make_masters)
    elif settings.stage:
        replacements += _zero2_replacements(settings, world, memory, make_masters)
    with ExitStack() as stack, _as_user_errors(settings.config.deepspeed):
        for replacement in replacements:
            stack.enter_context(replaced(*replacement))
        config = settings.engine_config(world.size)
        engine, *_ = initialize(model=module, optimizer=optimizer, config=config, **arguments)
    if settings.stage == 3:
        _pin_frozen_shards(module, settings, memory)
    elif settings.stage:
        _finish_zero2(engine.optimizer, settings, memory)
    return engine


@contextmanager
def _as_user_errors(file: str) -> Iterator[None]:
    """Turn DeepSpeed's failed assertions and wandb's errors into messages about the config file.

    DeepSpeed asserts that its settings go together, and its monitors log in, only as it starts.
    """
    try:
        yield
    except Exception as error:
        is_about_config = isinstance(error, AssertionError) or type(error).__module__.startswith("wandb")
        if not is_about_config or not str(error):
            raise
        reason = " ".join(str(error).split())
        raise UserError(f"DeepSpeed cannot start with {file}: {reason}") from error


def _pin(memory: PinnedMemory, tensor: torch.Tensor) -> torch.Tensor:
    """Pin a copy of the tensor at its exact size, unless it never crosses the bus."""
    if getattr(tensor, "stays_on_host", False):
        return tensor
    return memory.copy_of(tensor)


def _fp32_copy(weights: torch.Tensor, device: Any) -> torch.Tensor:
    """Make the masters of flat weights, a window at a time."""
    masters = torch.empty(len(weights), dtype=torch.float32, device=device)
    for start in range(0, len(weights), _CAST_WINDOW):
        masters[start : start + _CAST_WINDOW].copy_(weights[start : start + _CAST_WINDOW])
    return masters


def _stand_in(weights: torch.Tensor, device: Any) -> torch.Tensor:
    """Masters without memory, where the update keeps its own. They are NaN, so that nobody trusts what they read."""
    return torch.full((1,), math.nan, dtype=torch.float32, device=device).expand(len(weights))


def _allocate_host_gradient(
    masters: torch.Tensor, dtype: torch.dtype, settings: Settings, memory: PinnedMemory
) -> None:
    """Allocate the one host buffer of lean offload that crosses the bus. Gradients come down into it; weights go up."""
    # Allows a gradient of another dtype than the masters'.
    masters.grad_dtype = None
    masters.grad = memory.zeros(len(masters), dtype, pinned=settings.pins("optimizer"))


def _zero2_replacements(
    settings: Settings, world: HostGroup, memory: PinnedMemory, make_masters: MakeMasters
) -> list[Replacement]:
    """The replacements for ZeRO-1 and 2, which share one class."""
    owner = DeepSpeedZeroOptimizer
    split = owner.get_data_parallel_partitions
    loading = partial(limit_concurrent_ranks, world, settings.config.ranks_loading_at_once)

    def split_without_clones(wrapper: Any, flat: torch.Tensor, group: int) -> list[torch.Tensor]:
        partitions: list[Any] = [partition.as_subclass(_Partition) for partition in split(wrapper, flat, group)]
        for partition in partitions:
            partition.make_masters = make_masters
        return partitions

    def allocate_gradient(wrapper: Any) -> None:
        # Only DeepSpeed's own offload uses these three.
        wrapper.param_buffer_of_bit16_for_cpu_offload_groups.clear()
        wrapper.temp_grad_buffer_for_cpu_offload = None
        wrapper.temp_grad_buffer_for_gpu_offload = None
        _allocate_host_gradient(wrapper.single_partition_of_fp32_groups[0], settings.dtype, settings, memory)

    replacements: list[Replacement] = [
        # Where the device has no room for a second copy, DeepSpeed would make two in the host memory of every rank.
        (get_accelerator(), "available_memory", lambda: math.inf),
        (owner, "flatten_dense_tensors_aligned", staticmethod(partial(_flatten, loading))),
        (owner, "get_data_parallel_partitions", split_without_clones),
    ]
    if settings.is_lean:
        replacements.append((owner, "initialize_optimizer_states", allocate_gradient))
    return replacements


def _flatten(
    loading: Callable[[], AbstractContextManager[None]],
    parameters: list[nn.Parameter],
    alignment: int,
    *,
    use_cpu_data: bool,
    param_padding: list[int],
) -> torch.Tensor:
    """Move the weights into one flat tensor. Those on a device wait in host memory, so that it holds them only once."""
    device = parameters[0].device
    length = sum(parameter.numel() for parameter in parameters) + sum(param_padding)
    with loading():
        for parameter in parameters:
            parameter.data = parameter.data.cpu()
        get_accelerator().empty_cache()
        aligned_length = length + (-length % alignment)
        flat = torch.empty(aligned_length, dtype=parameters[0].dtype, device=device)
        start = 0
        for parameter, padding in zip(parameters, param_padding, strict=True):
            stop = start + parameter.numel()
            parameter.data = flat[start:stop].view(parameter.shape).copy_(parameter.data)
            flat[stop : stop + padding].zero_()
            start = stop + padding
        flat[length:].zero_()
    return flat


class _Partition(torch.Tensor):
    """A rank's range of the flat weights, which becomes its masters without an intermediate copy.

    DeepSpeed makes the masters with `detach().clone().to(...)`. Here the first two do nothing.
    """

    make_masters: MakeMasters
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def detach(self) -> torch.Tensor:
        return self

    def clone(self) -> torch.Tensor:  # type: ignore[override]
        return self

    def to(self, *, device: Any, dtype: torch.dtype) -> torch.Tensor:  # type: ignore[override]
        masters: Any = self.make_masters(self, device)
        # ZeRO-1 and 2 upload a 16-bit copy, and never the masters.
        masters.stays_on_host = True
        return masters


def _finish_zero2(wrapper: Any, settings: Settings, memory: PinnedMemory) -> None:
    """Put plain tensors in the place of the `_Partition`s, and allocate the buffer for DeepSpeed's own accumulation."""
    wrapper.parallel_partitioned_bit16_groups[0] = wrapper.get_data_parallel_partitions(wrapper.bit16_groups_flat[0], 0)
    if settings.offloads("optimizer") and not settings.is_lean and settings.accumulates_in_own_dtype:
        # DeepSpeed would pin this during the first step, through torch.
        length = len(wrapper.single_partition_of_fp32_groups[0])
        wrapper.accumulated_grads_in_cpu[0] = memory.zeros(length, settings.dtype, pinned=settings.pins("optimizer"))


def _zero3_replacements(settings: Settings, memory: PinnedMemory, make_masters: MakeMasters) -> list[Replacement]:
    """The replacements for ZeRO-3."""
    owner = DeepSpeedZeroOptimizer_Stage3

    def allocate_offloaded_weights(wrapper: Any) -> None:
        # DeepSpeed would pin them whatever the config says.
        for group in wrapper.trainable_param_groups:
            length = sum(parameter.partition_numel() for parameter in group["params"])
            weights = memory.zeros(length, settings.dtype, pinned=settings.pins("param"))
            wrapper.param_groups_fp16_flat_cpu_memory.append(weights)

    def allocate_gradients(wrapper: Any) -> None:
        for masters, weights in zip(
            wrapper.fp32_partitioned_groups_flat, wrapper.fp16_partitioned_groups_flat, strict=True
        ):
            _allocate_host_gradient(masters, weights.dtype, settings, memory)

    replacements: list[Replacement] = [(owner, "_create_param_groups_fp16_flat_cpu_memory", allocate_offloaded_weights)]
    if settings.is_lean:
        create_masters = partialmethod(owner._create_fp32_partitions, create_offloaded_master=make_masters)
        set_up = partialmethod(owner._setup_for_real_optimizer, allocate_grad_partitions=False)
        replacements += [
            (owner, "_create_fp32_partitions", create_masters),
            (owner, "_setup_for_real_optimizer", set_up),
            (owner, "initialize_optimizer_states", allocate_gradients),
        ]
    return replacements


def _pin_frozen_shards(module: Any, settings: Settings, memory: PinnedMemory) -> None:
    """Pin the offloaded shards of frozen parameters. The trained ones are in a flat buffer, which is pinned already."""
    if accelerator.device().type == "cpu" or not settings.pins("param"):
        return
    for parameter in module.parameters():
        if not parameter.requires_grad and parameter.ds_tensor.is_cpu:
            parameter.ds_tensor.data = memory.copy_of(parameter.ds_tensor)
