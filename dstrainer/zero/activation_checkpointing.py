"""Gradient checkpointing for any task's modules: by a library's own switch, or by class name."""

import difflib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from dstrainer.api.task import Task
from dstrainer.config import TrainConfig
from dstrainer.errors import UserError
from dstrainer.zero.activation_offload import ActivationOffload, Stashed, from_host, to_host
from dstrainer.zero.block_compile import Compiler

__all__ = ["Stashed", "enable_recomputation", "to_host"]


def enable_recomputation(
    task: Task,
    networks: Mapping[str, nn.Module],
    config: TrainConfig,
    stash: Callable[[torch.Tensor], Stashed] | None = None,
    compiler: Compiler | None = None,
) -> list[str]:
    """Turn on gradient checkpointing, and return the names of the networks that now recompute.

    Frozen networks do too, since a gradient may pass through them. With --offload_activations, `stash` takes the
    place of the copies on a side stream, as for fake tensors.
    """
    if not config.gradient_checkpointing:
        return []
    _check_classes(config.recomputed_classes, networks)
    classes = {*task.recomputed_classes(), *config.recomputed_classes}
    recompute = _Recompute(
        offloading=_offloading(stash) if config.offload_activations else nullcontext,
        compiled_call=compiler(_call) if compiler else None,
    )
    recomputed = []
    for name, network in networks.items():
        if _enable(network, classes, recompute):
            recomputed.append(name)
    if config.offload_activations and not recomputed:
        raise UserError("--offload_activations: no module is recomputed. Name their classes with --recomputed_classes.")
    return recomputed


def _offloading(stash: Callable[[torch.Tensor], Stashed] | None) -> Callable[[], AbstractContextManager[None]]:
    if stash is None:
        return ActivationOffload().around_call
    return partial(torch.autograd.graph.saved_tensors_hooks, stash, from_host)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@dataclass
class _Recompute:
    """Calls a function under `torch.utils.checkpoint`, and can keep its inputs in host memory."""

    offloading: Callable[[], AbstractContextManager[None]]
    compiled_call: Callable[..., Any] | None

    @torch.compiler.disable
    def __call__(self, function: Callable[..., Any], *arguments: Any, context_fn: Any = noop_context_fn) -> Any:
        if self.compiled_call and isinstance(function, partial):
            # transformers recomputes from within a block's forward, where compiling has stopped at this call.
            function = partial(self.compiled_call, function)
        if not torch.is_grad_enabled():
            return function(*arguments)
        # Within the function checkpoint's own hooks apply, so these see only its inputs.
        with self.offloading():
            # The reentrant form gives no gradient when the inputs need none, as with frozen embeddings.
            return checkpoint(function, *arguments, use_reentrant=False, context_fn=context_fn)


def _check_classes(wanted: list[str], networks: Mapping[str, nn.Module]) -> None:
    """Raise unless each class name belongs to a module of the networks."""
    present: set[str] = set()
    for network in networks.values():
        present.update(type(module).__name__ for module in network.modules())
    for name in wanted:
        if name not in present:
            nearest = difflib.get_close_matches(name, sorted(present), n=3, cutoff=0)
            raise UserError(f"--recomputed_classes: no module is a {name}. The nearest are {', '.join(nearest)}.")


def _enable(module: Any, classes: set[str], recompute: _Recompute) -> bool:
    """Make the module, or modules within it, recompute. Return whether any does."""
    if type(module).__name__ in classes:
        module.forward = partial(_recomputed_forward, module, module.forward, recompute)
        return True
    # Named classes take the place of a library's switch in the model that holds them.
    holds_named_class = any(type(inner).__name__ in classes for inner in module.modules())
    if not holds_named_class:
        if getattr(type(module), "supports_gradient_checkpointing", False):
            _enable_in_transformers(module, recompute)
            return True
        # diffusers' switch.
        if getattr(type(module), "_supports_gradient_checkpointing", False):
            module.enable_gradient_checkpointing(recompute)
            return True
    # A list, since any() alone would stop at the first child that recomputes.
    enabled = [_enable(child, classes, recompute) for child in module.children()]
    return any(enabled)


def _enable_in_transformers(model: Any, recompute: _Recompute) -> None:
    # transformers 5.17 has only the second name, which later releases deprecate.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
    for module in model.modules():
        if hasattr(module, "_gradient_checkpointing_func"):
            module._gradient_checkpointing_func = recompute
    if not any(parameter.requires_grad for parameter in model.parameters()):
        # transformers makes the embeddings need a gradient, which would send one through a teacher for nothing.
        for hook in getattr(model, "_require_grads_hooks", ()):
            hook.remove()


def _recomputed_forward(
    module: nn.Module, forward: Callable[..., Any], recompute: _Recompute, /, *arguments: Any, **keywords: Any
) -> Any:
    """The forward of a module of a named class."""
    # checkpoint looks only among its positional arguments for tensors to keep, and for devices to reseed.
    names = list(keywords)
    count = len(arguments)

    def call(*flat: Any) -> Any:
        return forward(*flat[:count], **dict(zip(names, flat[count:], strict=True)))

    # context_fn makes one context for the first pass, and one for the recomputation.
    return recompute(call, *arguments, *keywords.values(), context_fn=lambda: (nullcontext(), _BufferSnapshot(module)))


class _BufferSnapshot:
    """A module's persistent buffers before its first pass, such as batch norm's statistics.

    Within the block the module has copies of those, so the recomputation gives the same result and leaves no trace.
    """

    def __init__(self, module: nn.Module) -> None:
        self._snapshot = []
        for inner in module.modules():
            for name, buffer in inner.named_buffers(recurse=False):
                if name not in inner._non_persistent_buffers_set:
                    self._snapshot.append((inner, name, buffer.clone()))

    def __enter__(self) -> None:
        self._current = [getattr(inner, name) for inner, name, _ in self._snapshot]
        for inner, name, buffer in self._snapshot:
            setattr(inner, name, buffer.clone())

    def __exit__(self, *error: object) -> None:
        for (inner, name, _), buffer in zip(self._snapshot, self._current, strict=True):
            setattr(inner, name, buffer)
