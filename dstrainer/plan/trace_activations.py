"""Trace a task's own loss and its backward pass on networks of fake tensors."""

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
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.memory_model import Stretch
from dstrainer.zero.task_module import TaskModule

# The steps that are searched for turns. Each kind of turn is traced once.
_FIRST_STEPS = 100


def trace_passes(
    task: Task, networks: Mapping[str, nn.Module], inventory: Inventory, settings: Settings, *, on_cpu: bool
) -> list[list[Stretch]]:
    """Trace one micro-batch of each kind of turn. The networks are of no other use afterwards."""
    config = settings.config
    tracker = FakeTensorTracker()
    module = TaskModule(task, networks)
    _make_fake(module, tracker, settings.dtype)
    parameters = {key: parameter for key, (parameter, _) in module.keyed_parameters().items()}
    for key, parameter in parameters.items():
        parameter.requires_grad_(inventory.parameters[key].trained)
    trained_networks = tuple(name for name in networks if inventory.numels(trained=True, network=name))
    offloader = _Offloader(tracker)
    enable_recomputation(task, networks, config, offloader.stash)

    passes = []
    for turn, number in _first_step_of_each_turn(task, trained_networks, config.max_steps).items():
        for key, shape in inventory.parameters.items():
            parameters[key].requires_grad_(shape.trained and shape.network in turn)
        for name, network in networks.items():
            network.train(name in turn)
        task.begin_step(Step(number, config.seed, turn))
        batch = task.largest_batch(settings.micro_batch_size)
        trained = [parameter for parameter in parameters.values() if parameter.requires_grad]
        with nullcontext() if on_cpu else _fused_attention():
            passes.append(_trace(module, batch, tracker, trained))
    if on_cpu:
        return passes
    return [offloader.with_rounding(stretches) for stretches in passes]


def _first_step_of_each_turn(
    task: Task, default_turn: tuple[str, ...], max_steps: int | None
) -> dict[tuple[str, ...], int]:
    first_steps: dict[tuple[str, ...], int] = {}
    for number in range(min(_FIRST_STEPS, max_steps or _FIRST_STEPS)):
        for turn in task.turns(number) or [default_turn]:
            first_steps.setdefault(tuple(turn), number)
    return first_steps


@dataclass
class _Offloader:
    """Offloads activations, and notes what torch's allocator would pin for them."""

    tracker: FakeTensorTracker
    stashed_bytes: int = 0
    rounding_bytes: int = 0

    def stash(self, tensor: torch.Tensor) -> Stashed:
        stashed = to_host(tensor)
        if stashed[0] is not tensor and tensor.nbytes:
            self.tracker.mark_offloaded(stashed[0])
            next_power_of_two = 1 << (tensor.nbytes - 1).bit_length()
            self.stashed_bytes += tensor.nbytes
            self.rounding_bytes += next_power_of_two - tensor.nbytes
        return stashed

    def with_rounding(self, stretches: Sequence[Stretch]) -> list[Stretch]:
        """The stretches, each with its share of the allocator's rounding."""
        rounded = []
        for stretch in stretches:
            rounding = stretch.offloaded_bytes * self.rounding_bytes // max(1, self.stashed_bytes)
            rounded.append(replace(stretch, rounding_bytes=rounding))
        return rounded


def _make_fake(root: nn.Module, tracker: FakeTensorTracker, dtype: torch.dtype) -> None:
    """Replace parameters and meta buffers with fake tensors, in the dtypes that the engine gives them. Ties stay."""
    fakes = {}
    for parameter in root.parameters():
        fake = tracker.fake_like(parameter, dtype if parameter.is_floating_point() else None)
        fakes[parameter] = nn.Parameter(fake, parameter.requires_grad)
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module._parameters[name] = fakes[parameter]
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta:
                module._buffers[name] = tracker.fake_like(buffer, dtype if name.startswith("running_") else None)


def _trace(
    module: TaskModule, batch: Any, tracker: FakeTensorTracker, trained: Sequence[nn.Parameter]
) -> list[Stretch]:
    """Run the forward and backward pass, and record the memory up to each finished gradient."""
    stretches = []

    def take_gradient(parameter: torch.Tensor) -> None:
        peak = tracker.take_peak()
        parameter.grad = None
        stretches.append(Stretch(peak, tracker.live_bytes, parameter.numel(), tracker.take_offloaded_peak()))

    hooks = [parameter.register_post_accumulate_grad_hook(take_gradient) for parameter in trained]
    tracker.take_peak()
    for leaf in tree_leaves(batch):
        if isinstance(leaf, torch.Tensor):
            tracker.track(leaf)
    with tracker:
        module(batch).backward()
    for hook in hooks:
        hook.remove()
    return [*stretches, Stretch(tracker.take_peak(), tracker.live_bytes, 0, tracker.take_offloaded_peak())]


@contextmanager
def _fused_attention() -> Iterator[None]:
    """Turn attention dropout off: with it the CPU keeps the whole matrix of scores, and a GPU does not."""
    attend = functional.scaled_dot_product_attention

    def without_dropout(query: Any, key: Any, value: Any, attn_mask: Any = None, *others: Any, **named: Any) -> Any:
        named.pop("dropout_p", None)
        return attend(query, key, value, attn_mask, 0.0, *others[1:], **named)

    functional.scaled_dot_product_attention = without_dropout
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = attend
