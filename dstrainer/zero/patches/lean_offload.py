"""Lean offload: DeepSpeed reduces the gradient, and everything from there to the new weights is ours.

DeepSpeed's own offload sends a gradient to the device and back to accumulate it, widens it into an fp32 host buffer,
and waits for the device at each tensor. After the update it casts the masters in a pass of its own.

We replace the method that receives a reduced gradient, and the step. The gradient is summed in one host buffer of the
weights' dtype (see `host_gradients`), which the optimizer reads as it is. That saves the other host buffers and their
traffic. The values that reach the optimizer are the same either way.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.utils import combine_grad_norm_groups
from torch import nn

from dstrainer.distributed.host_group import HostGroup
from dstrainer.zero import accelerator
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.partitions import Stage
from dstrainer.zero.patches import grad_norm
from dstrainer.zero.patches.host_gradients import DownloadedGradients, HostGradients
from dstrainer.zero.pinning import PinnedMemory

# mallopt's number for the size from which a block is mapped on its own, and so goes back to the system when freed.
_M_MMAP_THRESHOLD = -3
_MMAP_THRESHOLD_BYTES = 1 << 20

# Takes the flat masters, which have their gradients, and the gradient's norm. Both still carry the loss scale.
ApplyUpdate = Callable[[list[torch.Tensor], float], None]


def should_return_freed_memory(settings: Settings) -> bool:
    """Whether the run calls `return_freed_memory`.

    Not in fp32, which is for CPUs: there, faulting the activations' pages in again slows every step. But a run that
    keeps state on disk is short of memory in any precision.
    """
    return settings.config.lean_offload and (settings.dtype != torch.float32 or bool(settings.spill_dir))


def return_freed_memory() -> None:
    """Make malloc return large freed blocks to the system, now and from now on.

    glibc otherwise raises its mmap threshold as it goes, and keeps every gradient that it has freed.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.malloc_trim(0)


class LeanOffload:
    """Replaces the offload branches and the step of a started ZeRO optimizer."""

    def __init__(
        self, stage: Stage, settings: Settings, world: HostGroup, memory: PinnedMemory, apply_update: ApplyUpdate
    ) -> None:
        self._stage = stage
        self._world = world
        self._apply_update = apply_update
        self._zero_stage = settings.stage
        self._bucket_size = settings.parsed_zero_block().reduce_bucket_size
        shards = list(stage.shards())
        # The host gradient buffer of each flat tensor of masters. `start_up` has allocated them.
        self._buffers: dict[torch.Tensor, Any] = {shard.masters: shard.masters.grad for shard in shards}
        self._shards = {shard.parameter: shard for shard in shards if shard.length}
        sums = {parameter: shard.view_in(self._buffers[shard.masters]) for parameter, shard in self._shards.items()}
        if accelerator.device().type == "cpu":
            self._gradients = HostGradients(sums)
        else:
            allocate = partial(memory.zeros, pinned=settings.pins("optimizer"))
            self._gradients = DownloadedGradients(sums, accelerator.device(), allocate)
        self._patch(stage.wrapper)

    def begin_backward(self, *, is_last: bool) -> None:
        self._gradients.is_last_pass = is_last

    def end_backward(self) -> None:
        """Free the last gradients before the next forward pass needs their room."""
        self._gradients.release()

    def discard_gradient(self) -> None:
        self._gradients.discard()

    def step(self) -> None:
        """Finish the sums, apply the update unless the gradient has overflowed, and exchange the weights."""
        wrapper = self._stage.wrapper
        self._stage.end_accumulation()
        norm = self._gradient_norm(self._gradients.finish())
        wrapper.overflow = not math.isfinite(norm)
        wrapper.loss_scaler.update_scale(wrapper.overflow)
        if not wrapper.overflow:
            with torch.no_grad():
                self._apply_update(list(self._buffers), norm)
        self._stage.publish_weights()

    @contextmanager
    def refusing_gradients(self) -> Iterator[None]:
        self._gradients.is_lent = True
        try:
            yield
        finally:
            self._gradients.is_lent = False

    def _patch(self, wrapper: Any) -> None:
        wrapper.step = self.step
        if self._zero_stage == 3:
            wrapper.partition_grads = self._take_partitions
        else:
            wrapper.copy_grads_in_partition = self._take_reduced
        if self._world.size > 1:
            return
        # A single rank bypasses the buckets.
        if self._zero_stage == 3:
            wrapper.reduce_ready_partitions_and_remove_grads = self._take_unreduced
        else:
            wrapper.process_gradients = self._take_unreduced
            # The end of a backward pass would reduce an empty bucket.
            wrapper.reduce_ipg_grads = lambda: None

    def _take_unreduced(self, parameter: Any, group: int = 0) -> None:
        """Take autograd's own gradient. A single rank has nothing to reduce, so it needs no copy into a bucket."""
        # A module that computes in tiles says when its gradient is complete.
        if parameter.grad is None or not getattr(parameter, "ds_grad_is_ready", True):
            return
        if parameter in self._shards:
            self._gradients.add(parameter, parameter.grad.reshape(-1))
        parameter.grad = None
        self._gradients.release(keep=self._bucket_size)

    def _take_reduced(self, parameter: Any, group: int = 0) -> None:
        """Take this rank's range of a gradient that ZeRO-1 or 2 has reduced, and left in its full shape."""
        shard = self._shards.get(parameter)
        if shard is not None:
            self._gradients.add(parameter, parameter.grad.view(-1).narrow(0, shard.offset, shard.length))
            # It lies in a bucket that DeepSpeed is about to fill again.
            self._gradients.release()
        parameter.grad = None

    def _take_partitions(self, parameters: list[Any], partitions: list[torch.Tensor]) -> None:
        """Take a bucket that ZeRO-3 has reduced. Each partition is this rank's range of a gradient, perhaps padded."""
        for parameter, partition in zip(parameters, partitions, strict=True):
            shard = self._shards.get(parameter)
            if shard is not None:
                self._gradients.add(parameter, partition[: shard.length])
        self._gradients.release()
        for parameter in parameters:
            if not parameter.grad.is_cpu:
                # It was made on the backward pass's stream, and read on this one.
                parameter.grad.record_stream(torch.accelerator.current_stream())
            parameter.grad = None

    def _gradient_norm(self, squares: Mapping[nn.Parameter, float]) -> float:
        """The norm of the whole gradient over all ranks, still multiplied by the loss scale."""
        by_buffer = dict.fromkeys(self._buffers, 0.0)
        for parameter, shard in self._shards.items():
            by_buffer[shard.masters] += squares[parameter]
        norms = [grad_norm.norm_over_ranks(local, self._zero_stage, self._world) for local in by_buffer.values()]
        return float(combine_grad_norm_groups(norms))
