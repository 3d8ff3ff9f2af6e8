"""Trace a task's own loss and its backward pass on hollow networks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from dstrainer.api.task import Step, Task
from dstrainer.plan.fake_tensor_tracker import FakeTensorTracker
from dstrainer.plan.parameter_shapes import Inventory
from dstrainer.zero.activation_checkpointing import Stashed, enable_recomputation, to_host
from dstrainer.zero.config.resolve import Settings
from dstrainer.zero.memory_model import Stretch
from dstrainer.zero.task_module import TaskModule

# The steps that are searched for turns. Each kind of turn is traced once.
_FIRST_STEPS = 100


def trace_passes(
    task: Task, networks: Mapping[str, nn.Module], inventory: Inventory, settings: Settings, *, on_cpu: bool
) -> list[list[Stretch]]:
    """One micro-batch of each turn. The networks are of no other use afterwards."""
    hollow, module, config = FakeTensorTracker(), TaskModule(task, networks), settings.config
    _hollow_out(module, hollow, settings.dtype)
    parameters = {key: parameter for key, (parameter, _) in module.keyed_parameters().items()}
    for key, parameter in parameters.items():
        parameter.requires_grad_(inventory.weights[key].trained)
    trained = tuple(name for name in networks if inventory.numels(trained=True, network=name))
    offloader = _Offloader(hollow)
    enable_recomputation(task, networks, config, offloader.stash)
    first_steps: dict[tuple[str, ...], int] = {}
    for number in range(min(_FIRST_STEPS, config.max_steps or _FIRST_STEPS)):
        for turn in task.turns(number) or [trained]:
            first_steps.setdefault(tuple(turn), number)
    passes = []
    for turn, number in first_steps.items():
        for key, weight in inventory.weights.items():
            parameters[key].requires_grad_(weight.trained and weight.network in turn)
        for name, network in networks.items():
            network.train(name in turn)
        task.begin_step(Step(number, config.seed, turn))
        batch = task.largest_batch(settings.micro_batch_size)
        with nullcontext() if on_cpu else _fused_attention():
            passes.append(_trace(module, batch, hollow, [each for each in parameters.values() if each.requires_grad]))
    return passes if on_cpu else [[offloader.with_rounding(stretch) for stretch in each] for each in passes]


@dataclass
class _Offloader:
    """Offloads activations, and notes what torch's allocator would pin for them."""

    hollow: FakeTensorTracker
    stashed_bytes: int = 0
    rounding_bytes: int = 0

    def stash(self, tensor: torch.Tensor) -> Stashed:
        stashed = to_host(tensor)
        if stashed[0] is not tensor and tensor.nbytes:
            self.hollow.set_aside(stashed[0])
            self.stashed_bytes += tensor.nbytes
            self.rounding_bytes += (1 << (tensor.nbytes - 1).bit_length()) - tensor.nbytes
        return stashed

    def with_rounding(self, stretch: Stretch) -> Stretch:
        rounding = stretch.offloaded_bytes * self.rounding_bytes // max(1, self.stashed_bytes)
        return replace(stretch, rounding_bytes=rounding)


def _hollow_out(root: nn.Module, hollow: FakeTensorTracker, dtype: torch.dtype) -> None:
    """In the dtypes that the engine gives them. Tied parameters stay tied."""
    twins = {
        each: nn.Parameter(hollow.like(each, dtype if each.is_floating_point() else None), each.requires_grad)
        for each in root.parameters()
    }
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module._parameters[name] = twins[parameter]
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta:
                module._buffers[name] = hollow.like(buffer, dtype if name.startswith("running_") else None)


def _trace(module: TaskModule, batch: Any, hollow: FakeTensorTracker, trained: Sequence[nn.Parameter]) -> list[Stretch]:
    stretches = []

    def take_gradient(parameter: torch.Tensor) -> None:
        peak = hollow.take_peak()
        parameter.grad = None
        stretches.append(Stretch(peak, hollow.live_bytes, parameter.numel(), hollow.take_peak_aside()))

    hooks = [parameter.register_post_accumulate_grad_hook(take_gradient) for parameter in trained]
    hollow.take_peak()
    for leaf in tree_leaves(batch):
        if isinstance(leaf, torch.Tensor):
            hollow.count(leaf)
    with hollow:
        module(batch).backward()
    for hook in hooks:
        hook.remove()
    return [*stretches, Stretch(hollow.take_peak(), hollow.live_bytes, 0, hollow.take_peak_aside())]


@contextmanager
def _fused_attention() -> Iterator[None]:
    """With dropout the CPU's attention keeps the whole matrix of scores, and a GPU's does not."""
    attend = functional.scaled_dot_product_attention

    def without_dropout(query: Any, key: Any, value: Any, attn_mask: Any = None, *others: Any, **named: Any) -> Any:
        named.pop("dropout_p", None)
        return attend(query, key, value, attn_mask, 0.0, *others[1:], **named)

    functional.scaled_dot_product_attention = without_dropout
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = attend
