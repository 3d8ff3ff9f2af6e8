"""A task's networks, made ready for DeepSpeed, and the modes that they run in."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from dstrainer.api.task import Task
from dstrainer.errors import UserError
from dstrainer.tensors.keys import split_key
from dstrainer.tensors.unsaved import unsaved_parameters
from dstrainer.zero.activation_checkpointing import enable_recomputation
from dstrainer.zero.block_compile import compile_blocks, make_compiler
from dstrainer.zero.build_networks import cast_and_place, gather_adapted_experts_whole
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.eval_mode import in_eval_mode
from dstrainer.zero.task_module import TaskModule


class Networks:
    """Freezes, casts, places and compiles the networks that a task has built, and turns on their recomputation."""

    def __init__(self, task: Task, built: Mapping[str, nn.Module], settings: Settings) -> None:
        config = settings.config
        self.by_name = dict(built)
        self.module = TaskModule(task, built)
        # Each parameter under its first key, and the other keys that it is tied to. Only those that are saved.
        self.parameters: dict[str, nn.Parameter] = {}
        self.aliases: dict[str, tuple[str, ...]] = {}
        unsaved = unsaved_parameters(self.module)
        for key, (parameter, aliases) in self.module.keyed_parameters().items():
            if parameter not in unsaved:
                self.parameters[key] = parameter
                self.aliases[key] = aliases

        self.groups = self.module.group_settings(config.optimizer.groups)
        for key, parameter in self.parameters.items():
            if self.groups[key].frozen:
                parameter.requires_grad_(False)
        self.trained_parameters = {key: each for key, each in self.parameters.items() if each.requires_grad}
        if not self.trained_parameters:
            raise UserError(
                "Nothing is left to train: every parameter is frozen, by the task or by --optimizer.groups."
            )
        # The names of the networks that have a trained parameter.
        self.trained = [name for name, network in built.items() if _has_trained_parameter(network)]
        unknown = config.networks.keys() - set(self.trained)
        if unknown:
            raise UserError(f"--networks.{min(unknown)}: the trained networks are {', '.join(self.trained)}.")

        for name, network in built.items():
            network.train(name in self.trained)
        cast_and_place(self.module, settings.dtype)
        if settings.stage == 3:
            gather_adapted_experts_whole(self.module)
        compiler = make_compiler(config.compile_backend) if config.compile else None
        if compiler:
            compile_blocks(built.values(), compiler)
        self.recomputed = enable_recomputation(task, built, config, compiler=compiler)

    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that a state dict holds, by key."""
        return {key: buffer for key, (buffer, _) in self.module.keyed_buffers().items()}

    def keys_trained_by(self, names: Sequence[str]) -> set[str]:
        """The trained parameters that these networks have, those that they share with others included."""
        keys = set()
        for key in self.trained_parameters:
            if any(split_key(each)[0] in names for each in (key, *self.aliases[key])):
                keys.add(key)
        return keys

    @contextmanager
    def training_only(self, names: Sequence[str]) -> Iterator[None]:
        """A block in which the other networks are as frozen ones are: in eval mode, and without gradients."""
        active_keys = self.keys_trained_by(names)
        idle_parameters = [parameter for key, parameter in self.trained_parameters.items() if key not in active_keys]
        idle_networks = [self.by_name[name] for name in self.trained if name not in names]
        active_modules = {module for name in names for module in self.by_name[name].modules()}
        with in_eval_mode(idle_networks, except_for=active_modules):
            for parameter in idle_parameters:
                parameter.requires_grad_(False)
            try:
                yield
            finally:
                for parameter in idle_parameters:
                    parameter.requires_grad_(True)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A block in which all networks are in eval mode, and nothing has a gradient."""
        with in_eval_mode(self.by_name.values()), torch.no_grad():
            yield


def _has_trained_parameter(network: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in network.parameters())
