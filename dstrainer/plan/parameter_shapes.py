"""Build a task's networks without weights, and list the shapes of their parameters."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from dstrainer.api.task import BuildContext, Task
from dstrainer.checkpoint.originals import ATTRIBUTE
from dstrainer.config import TrainConfig
from dstrainer.errors import UserError
from dstrainer.plan.encoder_memory import EncoderMemory, HasEncoders
from dstrainer.tensors.keys import split_key
from dstrainer.tensors.quantized import quantized_weights, require_layout_for
from dstrainer.tensors.unsaved import unsaved_parameters
from dstrainer.zero.build_networks import checked_networks, full_shape, model_size
from dstrainer.zero.config.settings import ModelSize, Settings
from dstrainer.zero.task_module import TaskModule


@dataclass(frozen=True)
class ParameterShape:
    network: str
    shape: tuple[int, ...]
    trained: bool
    # What it takes with its scales, if it is quantized.
    quantized_bytes: int = 0
    # Whether loading rounds it. If it is frozen, checkpoints then store it in fp32.
    is_rounded: bool = False
    is_saved: bool = True

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Inventory:
    """All that a memory estimate needs to know of a task's networks."""

    # By key, each tied parameter once.
    parameters: dict[str, ParameterShape]
    buffer_bytes: int
    # The most elements that one module holds itself.
    largest_module: int
    size: ModelSize
    other_device_bytes: int
    # The networks that have a LoRA, which is exported without its base.
    adapted: frozenset[str] = frozenset()
    encoders: EncoderMemory = field(default_factory=EncoderMemory)

    @property
    def trained(self) -> list[ParameterShape]:
        return [parameter for parameter in self.parameters.values() if parameter.trained]

    @property
    def quantized(self) -> list[ParameterShape]:
        return [parameter for parameter in self.parameters.values() if parameter.quantized_bytes]

    @property
    def quantized_bytes(self) -> int:
        return sum(parameter.quantized_bytes for parameter in self.parameters.values())

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """The size of all weights, trained and frozen, in a run of that precision."""
        return dtype.itemsize * (self.count(trained=True) + self.count(trained=False)) + self.quantized_bytes

    def numels(self, *, trained: bool, network: str | None = None) -> list[int]:
        """The size of each trained or each frozen parameter that is not quantized, of one network or of all."""
        sizes = []
        for parameter in self.parameters.values():
            if parameter.trained == trained and network in (None, parameter.network) and not parameter.quantized_bytes:
                sizes.append(parameter.numel)
        return sizes

    def count(self, *, trained: bool, network: str | None = None) -> int:
        """The number of trained or of frozen elements that are not quantized, in one network or in all."""
        return sum(self.numels(trained=trained, network=network))


def build_on_meta_device(task: Task, settings: Settings) -> tuple[dict[str, nn.Module], int]:
    """Build the networks without weights, and return them with the task's `other_device_bytes`."""
    context = BuildContext(
        dtype=settings.dtype,
        device=torch.device("meta"),
        seed=settings.config.seed,
        sharded=nullcontext,
        gathered=lambda parameters: nullcontext(),
        shapes_only=True,
    )
    try:
        with context.device:
            networks = checked_networks(task, task.build_networks(context))
            require_layout_for(networks.values(), settings.stage)
            return networks, int(task.other_device_bytes(context))
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"{type(task).__name__} cannot build its networks on the meta device: {first_line(error)} Where "
            "context.shapes_only is set, build_networks must build them from their configs and load no weights."
        ) from None


def first_line(error: Exception) -> str:
    """The error's type and the first line of its message, as a sentence."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300]}".rstrip(". :") + "."


def take_inventory(
    task: Task, networks: Mapping[str, nn.Module], config: TrainConfig, other_device_bytes: int = 0
) -> Inventory:
    """List the networks' parameters without changing them. The networks may be real ones too, sharded or not."""
    module = TaskModule(task, networks)
    groups = module.group_settings(config.optimizer.groups)
    quantized = quantized_weights(module)
    unsaved = unsaved_parameters(module)
    shapes = {}
    for key, (parameter, _) in module.keyed_parameters().items():
        network = split_key(key)[0]
        trained = parameter.requires_grad and not groups[key].frozen
        if weight := quantized.get(parameter):
            shape = ParameterShape(network, weight.shape, trained=False, quantized_bytes=weight.nbytes)
        else:
            shape = ParameterShape(network, full_shape(parameter), trained, is_rounded=hasattr(parameter, ATTRIBUTE))
        shapes[key] = replace(shape, is_saved=parameter not in unsaved)
    if not any(shape.trained for shape in shapes.values()):
        raise UserError("There is nothing to plan: the task or --optimizer.groups freezes every parameter.")
    return Inventory(
        parameters=shapes,
        # A sparse tensor has no `nbytes`.
        buffer_bytes=sum(buffer.nbytes for buffer in module.buffers() if buffer.layout == torch.strided),
        largest_module=max(map(_own_numel, module.modules())),
        size=model_size(task, module.networks, config),
        other_device_bytes=other_device_bytes,
        adapted=frozenset(name for name, network in networks.items() if hasattr(network, "peft_config")),
    )


def with_encoders(inventory: Inventory, task: Task) -> Inventory:
    """Add what the task's encoders need, if it has any. It takes a trace, which the check at start-up goes without."""
    if not isinstance(task, HasEncoders):
        return inventory
    encoders = task.encoder_memory()
    return replace(inventory, other_device_bytes=encoders.resident, encoders=encoders)


def _own_numel(module: nn.Module) -> int:
    return sum(math.prod(full_shape(parameter)) for parameter in module.parameters(recurse=False))
