"""Run torch code without the numbers, and count the bytes that its tensors would hold."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGEST_REAL_BYTES = 1 << 24


class FakeTensorTracker(TorchDispatchMode):
    """What derives from a hollow tensor is hollow, and so is what is large. The rest is computed.

    So masks, labels and times keep their values, and code that looks at them takes the branches of a real run. FakeTensorTracker
    tensors say that they are on the CPU: on the meta device attention would keep the whole matrix of scores.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._sizes: dict[int, int] = {}
        self._aside: dict[int, int] = {}
        self.live_bytes = self.peak_bytes = self._peak_aside = 0

    def like(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        with self._fake:
            return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")

    def count(self, tensor: torch.Tensor) -> None:
        """From now until its memory is freed."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._forget, id(storage))
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def take_peak(self) -> int:
        peak, self.peak_bytes = self.peak_bytes, 0
        return max(peak, self.live_bytes)

    def set_aside(self, tensor: torch.Tensor) -> None:
        """Count it as kept in other memory."""
        key = id(tensor.untyped_storage())
        self._aside[key], self._sizes[key] = self._sizes[key], 0
        self.live_bytes -= self._aside[key]
        self._peak_aside = max(self._peak_aside, sum(self._aside.values()))

    def take_peak_aside(self) -> int:
        peak, self._peak_aside = self._peak_aside, sum(self._aside.values())
        return peak

    def _forget(self, key: int) -> None:
        self._aside.pop(key, None)
        self.live_bytes -= self._sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.ops.prim.device.default:
            return func(*args)
        inputs = _tensors((args, kwargs))
        if any(map(_is_meta, inputs)):
            # The task made it while it built its networks, and no module lists it.
            args, kwargs = tree_map_only(torch.Tensor, lambda t: self.like(t) if _is_meta(t) else t, (args, kwargs))
            inputs = _tensors((args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        allocates = not all(returned.alias_info for returned in func._schema.returns)
        if not any(isinstance(tensor, FakeTensor) for tensor in inputs):
            result = self._computed_if_small(func, args, kwargs) if allocates else func(*args, **kwargs)
        elif func is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point():
            # As when a loss is logged. A whole number or a truth value would decide a shape or a branch.
            return 1.0
        else:
            with self._fake:
                result = func(*args, **kwargs)
        if allocates:
            given = {id(tensor.untyped_storage()) for tensor in inputs}
            for tensor in _tensors(result):
                if id(tensor.untyped_storage()) not in given:
                    self.count(tensor)
        return result

    def _computed_if_small(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # An operation whose result's size depends on the values has no hollow form.
        with suppress(RuntimeError), self._fake:
            hollow = func(*args, **kwargs)
            if any(tensor.numel() * tensor.itemsize > _LARGEST_REAL_BYTES for tensor in _tensors(hollow)):
                return hollow
        return func(*args, **kwargs)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_meta(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and tensor.is_meta
