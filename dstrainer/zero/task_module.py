"""A task's networks as the one module that DeepSpeed wraps."""

from collections.abc import Callable, Iterable, Mapping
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
        """Return the task's summed loss on the batch, or call `instead` with the networks."""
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
        keyed = []
        for network, module in self.by_name.items():
            for name, parameter in module.named_parameters(remove_duplicate=False):
                keyed.append((tensor_key(network, name), parameter))
        return _group_ties(keyed)

    def group_settings(self, groups: list[ParameterGroup]) -> dict[str, GroupSettings]:
        """Each parameter's settings. A pattern may match any of its keys, with or without the network."""
        names: dict[str, list[str]] = {}
        for key, (_, aliases) in self.keyed_parameters().items():
            names[key] = []
            for tied_key in (key, *aliases):
                _, name = split_key(tied_key)
                names[key] += [tied_key, name]
        return assign_groups(groups, names)

    def keyed_buffers(self) -> dict[str, tuple[Any, tuple[str, ...]]]:
        """Like `keyed_parameters`, for the persistent buffers. Do not cache them: a module may replace one."""
        keyed = []
        for network, root in self.by_name.items():
            for path, module in root.named_modules(remove_duplicate=False):
                for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                    if name not in module._non_persistent_buffers_set:
                        full_name = f"{path}.{name}".lstrip(".")
                        keyed.append((tensor_key(network, full_name), buffer))
        return _group_ties(keyed)


def _group_ties(keyed: Iterable[tuple[str, torch.Tensor]]) -> dict[str, tuple[Any, tuple[str, ...]]]:
    """Map each tensor's first key to the tensor and its other keys."""
    keys_of: dict[torch.Tensor, list[str]] = {}
    for key, tensor in keyed:
        keys_of.setdefault(tensor, []).append(key)
    return {keys[0]: (tensor, tuple(keys[1:])) for tensor, keys in keys_of.items()}
