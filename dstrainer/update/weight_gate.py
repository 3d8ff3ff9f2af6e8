"""Make whatever reads a weight wait until the update has written it.

A model may read a parameter outside its module's forward, and a callback may have kept a reference, so hooks on modules
are not enough. A stale tensor instead gets a subclass that intercepts every torch call. Its first use waits, and gives
it its own class back.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

_GATE = "_dstrainer_gate"
# These do not look at the values. Anything else waits.
_ATTRIBUTES = "device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_sparse layout ndim requires_grad shape"
_METHODS = "__len__ dim element_size is_contiguous is_floating_point nelement numel requires_grad_ size stride"
_WITHOUT_VALUES = {getattr(torch.Tensor, name) for name in f"{_ATTRIBUTES} {_METHODS}".split()}


class WeightGate:
    """`handles` has, for each parameter, the tensor through which this rank's weights are read."""

    def __init__(self, handles: Mapping[str, torch.Tensor], wait_for_weight: Callable[[str], None]) -> None:
        self._handles = handles
        self._wait_for_weight = wait_for_weight
        self._first_uses: list[str] = []
        # Each parameter's place among the first uses after its last update.
        self._places: dict[str, int] = {}

    def close(self, keys: Iterable[str]) -> None:
        """Mark these parameters as stale."""
        self.open_all()
        for key in keys:
            handle = self._handles[key]
            self._places.pop(key, None)
            setattr(handle, _GATE, (self, key))
            handle.__class__ = _stale_class(type(handle))

    def open_all(self) -> None:
        """Call once no weight is stale."""
        for handle in self._handles.values():
            _restore(handle)
        self._places |= {key: place for place, key in enumerate(self._first_uses)}
        self._first_uses.clear()

    def place_of(self, key: str) -> int:
        """Sort by this to update in the order in which the weights were needed last time. Unused ones come last."""
        return self._places.get(key, len(self._handles))

    def pass_through(self, key: str) -> None:
        self._wait_for_weight(key)
        self._first_uses.append(key)


def touch_parameters_before_forward(module: nn.Module) -> None:
    """For C++ extensions and compiled code, which read a parameter's memory where no subclass can intercept it."""
    is_whole = _runs_as_a_whole(module)
    if any(parameter.requires_grad for parameter in module.parameters(recurse=is_whole)):
        # A script module refuses the method, but runs the hook.
        nn.Module.register_forward_pre_hook(module, partial(_touch_parameters, recurse=is_whole))
    if not is_whole:
        for child in module.children():
            touch_parameters_before_forward(child)


def _runs_as_a_whole(module: nn.Module) -> bool:
    """Whether hooks on its children would not run, or would break its compiled graph."""
    if isinstance(module, torch.jit.ScriptModule | nn.MultiheadAttention):
        return True
    forward = vars(module).get("forward")
    # Recomputation wraps a compiled forward in a partial.
    functions = [module._compiled_call_impl, forward, *getattr(forward, "args", ())]
    return any(hasattr(function, "_torchdynamo_orig_callable") for function in functions)


# Tracing would drop calls whose results are not used.
@torch.compiler.disable
def _touch_parameters(module: nn.Module, inputs: Any, *, recurse: bool) -> None:
    for parameter in module.parameters(recurse=recurse):
        parameter.data_ptr()


@cache
def _stale_class(own_class: type) -> type:
    members = {"__torch_function__": classmethod(_after_waiting), "own_class": own_class, "__slots__": ()}
    return type(own_class.__name__, (own_class,), members)


def _restore(tensor: Any) -> None:
    if "own_class" in vars(type(tensor)):
        tensor.__class__ = tensor.own_class
        vars(tensor).pop(_GATE, None)


@torch.compiler.disable
def _after_waiting(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    # A property's getter and setter belong to its descriptor.
    if getattr(function, "__self__", function) in _WITHOUT_VALUES:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    for argument in tree_leaves((args, kwargs)):
        if isinstance(argument, torch.Tensor):
            if entry := vars(argument).get(_GATE):
                gate, key = entry
                gate.pass_through(key)
            _restore(argument)
    return function(*args, **kwargs)
