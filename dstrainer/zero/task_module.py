"""A task's networks as the one module that DeepSpeed wraps."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from dstrainer.api.task import Loss, Task
from dstrainer.config import ParameterGroup
from dstrainer.errors import UserError
from dstrainer.tensors.keys import split_key, tensor_key
from dstrainer.update.param_groups import GroupSettings, assign_groups


class TaskModule(nn.Module):
    """The task's loss runs inside this module's forward, so ZeRO-3 sees every use of a parameter."""

    def __init__(self, task: Task, networks: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleDict(networks)
        self.by_name = dict(networks)
        self.task = task
        # Kept out of the output, which DeepSpeed searches for tensors to hook.
        self.last_metrics: Mapping[str, torch.Tensor | float] = {}

    def forward(self, batch: Any, instead: Callable[[Mapping[str, nn.Module]], None] | None = None) -> Any:
        if instead:
            return instead(self.by_name)
        result = self.task.loss(self.by_name, batch)
        loss = result if isinstance(result, Loss) else Loss(result)
        if not isinstance(loss.total, torch.Tensor) or loss.total.dim():
            raise UserError(f"{type(self.task).__name__}.loss must return a scalar tensor: the sum over the batch.")
        self.last_metrics = loss.metrics
        return loss.total

    def keyed_parameters(self) -> dict[str, tuple[Any, tuple[str, ...]]]:
        """Each parameter under its first key, with the keys that are tied to it."""
        return _without_ties(
            (tensor_key(network, name), parameter)
            for network, module in self.by_name.items()
            for name, parameter in module.named_parameters(remove_duplicate=False)
        )

    def group_settings(self, groups: list[ParameterGroup]) -> dict[str, GroupSettings]:
        """A pattern may match any of a parameter's keys, with or without its network."""
        names = {
            key: [name for each in (key, *aliases) for name in (each, split_key(each)[1])]
            for key, (_, aliases) in self.keyed_parameters().items()
        }
        return assign_groups(groups, names)

    def keyed_buffers(self) -> dict[str, tuple[Any, tuple[str, ...]]]:
        """The same for the buffers that a state dict holds. Looked up anew, since a module may replace one."""
        return _without_ties(
            (tensor_key(network, f"{path}.{name}".lstrip(".")), buffer)
            for network, root in self.by_name.items()
            for path, module in root.named_modules(remove_duplicate=False)
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if name not in module._non_persistent_buffers_set
        )


def _without_ties(keyed: Any) -> dict[str, tuple[Any, tuple[str, ...]]]:
    keys_of: dict[torch.Tensor, list[str]] = {}
    for key, tensor in keyed:
        keys_of.setdefault(tensor, []).append(key)
    return {keys[0]: (tensor, tuple(keys[1:])) for tensor, keys in keys_of.items()}
