"""Trace a task's own loss and its backward pass on networks of fake tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from dstrainer.api.task import Step, Task
from dstrainer.errors import UserError
from dstrainer.plan.fake_tensor_tracker import FakeTensorTracker, Usage
from dstrainer.plan.parameter_shapes import Inventory
from dstrainer.zero.activation_checkpointing import Stashed, enable_recomputation
from dstrainer.zero.activation_offload import stays_on_device
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.memory_model import Stretch
from dstrainer.zero.task_module import TaskModule

# The steps that are searched for turns. Each kind of turn is traced once.
_FIRST_STEPS = 100
# With offload the device holds the inputs of the module at work, and those of one more that are on the bus.
_MODULES_ON_DEVICE = 2

# One micro-batch of each kind of turn.
Passes = list[list[Stretch]]


@dataclass(frozen=True)
class Trace:
    """The passes without --offload_activations, and with it."""

    kept: Passes
    offloaded: Passes

    @property
    def can_offload(self) -> bool:
        return self.kept != self.offloaded


class Tracer:
    """Traces each micro-batch size at most once. The networks are of no other use afterwards."""

    def __init__(
        self,
        task: Task,
        networks: Mapping[str, nn.Module],
        inventory: Inventory,
        settings: Settings,
        fast_precisions: Sequence[str],
        *,
        on_cpu: bool,
    ) -> None:
        self._task = task
        self._networks = networks
        self._inventory = inventory
        self._config = settings.config
        self._on_cpu = on_cpu
        self._tracker = FakeTensorTracker(emulates_16_bit=on_cpu and settings.config.precision not in fast_precisions)
        self._module = TaskModule(task, networks)
        # By micro-batch size.
        self.traces: dict[int, Trace] = {}
        _make_fake(self._module, self._tracker, settings.dtype)
        self._parameters = {key: parameter for key, (parameter, _) in self._module.keyed_parameters().items()}
        for key, parameter in self._parameters.items():
            parameter.requires_grad_(inventory.parameters[key].trained)
        try:
            enable_recomputation(task, networks, replace(self._config, offload_activations=True), self._stash)
        except UserError:
            # Nothing can be offloaded. This raises again if the mistake is in the run's own options.
            enable_recomputation(task, networks, self._config, self._stash)

    def trace(self, size: int) -> Trace:
        if size not in self.traces:
            trained = tuple(name for name in self._networks if self._inventory.numels(trained=True, network=name))
            turns = _first_step_of_each_turn(self._task, trained, self._config.max_steps)
            self._tracker.largest_input_bytes = 0
            passes = [self._trace_turn(turn, number, size) for turn, number in turns.items()]
            self.traces[size] = Trace([kept for kept, _ in passes], [offloaded for _, offloaded in passes])
        return self.traces[size]

    def guess(self, size: int) -> Trace:
        """The trace of that size if there is one, and otherwise a line between the two nearest."""
        if size in self.traces:
            return self.traces[size]
        below = max(each for each in self.traces if each < size)
        above = min(each for each in self.traces if each > size)
        share = (size - below) / (above - below)
        low = self.traces[below]
        high = self.traces[above]
        return Trace(_between(low.kept, high.kept, share), _between(low.offloaded, high.offloaded, share))

    def _trace_turn(self, turn: tuple[str, ...], number: int, size: int) -> tuple[list[Stretch], list[Stretch]]:
        for key, shape in self._inventory.parameters.items():
            self._parameters[key].requires_grad_(shape.trained and shape.network in turn)
        for name, network in self._networks.items():
            network.train(name in turn)
        self._task.begin_step(Step(number, self._config.seed, turn))
        batch = self._task.largest_batch(size)
        trained = [parameter for parameter in self._parameters.values() if parameter.requires_grad]
        with nullcontext() if self._on_cpu else _fused_attention():
            records = _trace(self._module, batch, self._tracker, trained)

        inputs = _MODULES_ON_DEVICE * self._tracker.largest_input_bytes
        kept = []
        offloaded = []
        for peak, end, numel in records:
            kept.append(Stretch(peak.without_offload, end.without_offload, numel))
            rounding = 0 if self._on_cpu else peak.rounding
            in_transit = min(inputs, peak.on_host)
            offloaded.append(
                Stretch(peak.on_device + in_transit, end.on_device + in_transit, numel, peak.on_host, rounding)
            )
        return kept, offloaded

    def _stash(self, tensor: torch.Tensor) -> Stashed:
        """Note what `to_host` would copy, and copy nothing, so that one trace serves both kinds of run."""
        if tensor.nbytes and not stays_on_device(tensor):
            tensor = tensor.detach()
            self._tracker.mark_offloaded(tensor)
        return tensor, tensor.device


def _between(low: Passes, high: Passes, share: float) -> Passes:
    passes = []
    for low_pass, high_pass in zip(low, high, strict=True):
        stretches = []
        for first, second in zip(low_pass, high_pass, strict=False):
            figures = zip(astuple(first), astuple(second), strict=True)
            stretches.append(Stretch(*(round(start + share * (end - start)) for start, end in figures)))
        passes.append(stretches)
    return passes


def _first_step_of_each_turn(
    task: Task, default_turn: tuple[str, ...], max_steps: int | None
) -> dict[tuple[str, ...], int]:
    first_steps: dict[tuple[str, ...], int] = {}
    for number in range(min(_FIRST_STEPS, max_steps or _FIRST_STEPS)):
        for turn in task.turns(number) or [default_turn]:
            first_steps.setdefault(tuple(turn), number)
    return first_steps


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
) -> list[tuple[Usage, Usage, int]]:
    """Run the forward and backward pass. For each `Stretch`, record its peak, its end and its gradient's elements."""
    records = []

    def take_gradient(parameter: torch.Tensor) -> None:
        peak = tracker.take_peak()
        parameter.grad = None
        records.append((peak, tracker.usage, parameter.numel()))

    hooks = [parameter.register_post_accumulate_grad_hook(take_gradient) for parameter in trained]
    tracker.take_peak()
    for leaf in tree_leaves(batch):
        if isinstance(leaf, torch.Tensor):
            tracker.track(leaf)
    with tracker:
        module(batch).backward()
    for hook in hooks:
        hook.remove()
    return [*records, (tracker.take_peak(), tracker.usage, 0)]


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
