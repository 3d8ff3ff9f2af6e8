"""A task's networks as shapes: built without weights, and listed."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from dstrainer.api.task import BuildContext, Task
from dstrainer.config import TrainConfig
from dstrainer.errors import UserError
from dstrainer.tensors.keys import split_key
from dstrainer.zero.build_networks import checked_networks, full_shape, model_size
from dstrainer.zero.config.resolve import ModelSize, Settings
from dstrainer.zero.task_module import TaskModule


@dataclass(frozen=True)
class Weight:
    network: str
    shape: torch.Size
    trained: bool


@dataclass(frozen=True)
class Inventory:
    # By key, each tied parameter once.
    weights: dict[str, Weight]
    buffer_bytes: int
    # The most elements that one module holds itself.
    largest_module: int
    size: ModelSize
    other_device_bytes: int

    def numels(self, *, trained: bool, network: str | None = None) -> list[int]:
        return [
            weight.shape.numel()
            for weight in self.weights.values()
            if weight.trained == trained and network in (None, weight.network)
        ]


def build_shapes(task: Task, settings: Settings) -> tuple[dict[str, nn.Module], int]:
    """The networks on the meta device, and the task's `other_device_bytes`."""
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
            return checked_networks(task, task.build_networks(context)), int(task.other_device_bytes(context))
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"{type(task).__name__} cannot build its networks on the meta device: {first_line(error)} Where "
            "context.shapes_only is set, build_networks must build them from their configs and load no weights."
        ) from None


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}".rstrip(". :") + "."


def take_inventory(
    task: Task, networks: Mapping[str, nn.Module], config: TrainConfig, other_device_bytes: int = 0
) -> Inventory:
    """Changes nothing, and takes real networks too, sharded or not."""
    module = TaskModule(task, networks)
    parameters = module.keyed_parameters()
    groups = module.group_settings(config.optimizer.groups)
    weights = {
        key: Weight(split_key(key)[0], torch.Size(full_shape(each)), each.requires_grad and not groups[key].frozen)
        for key, (each, _) in parameters.items()
    }
    if not any(weight.trained for weight in weights.values()):
        raise UserError("There is nothing to plan: the task or --optimizer.groups freezes every parameter.")
    owned = [
        sum(torch.Size(full_shape(each)).numel() for each in owner.parameters(recurse=False))
        for owner in module.modules()
    ]
    buffers = sum(buffer.nbytes for buffer in module.buffers())
    return Inventory(weights, buffers, max(owned), model_size(task, module.networks, config), other_device_bytes)
