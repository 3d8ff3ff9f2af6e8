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
    """A dispatch mode that computes with fake tensors where it can, and tracks the bytes that are alive.

    A result is fake if one of its inputs is, or if it is large. The rest is computed, so masks, labels and times keep
    their values, and code that looks at them takes the branches of a real run. The fake tensors say that they are on
    the CPU: on the meta device attention would keep the whole matrix of scores.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        # Both by the id of a storage. An offloaded one counts as 0 in the first.
        self._sizes: dict[int, int] = {}
        self._offloaded_sizes: dict[int, int] = {}
        self.live_bytes = 0
        self._peak_bytes = 0
        self._peak_offloaded_bytes = 0

    def fake_like(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        with self._fake_mode:
            return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")

    def track(self, tensor: torch.Tensor) -> None:
        """Count the tensor's memory from now until it is freed."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._forget, id(storage))
            self.live_bytes += storage.nbytes()
            self._peak_bytes = max(self._peak_bytes, self.live_bytes)

    def take_peak(self) -> int:
        """The most bytes that were alive since the last call."""
        peak = max(self._peak_bytes, self.live_bytes)
        self._peak_bytes = 0
        return peak

    def mark_offloaded(self, tensor: torch.Tensor) -> None:
        """Count a tracked tensor as kept in host memory from now on."""
        key = id(tensor.untyped_storage())
        size = self._sizes[key]
        self._sizes[key] = 0
        self._offloaded_sizes[key] = size
        self.live_bytes -= size
        self._peak_offloaded_bytes = max(self._peak_offloaded_bytes, sum(self._offloaded_sizes.values()))

    def take_offloaded_peak(self) -> int:
        """The most bytes that were offloaded since the last call."""
        peak = self._peak_offloaded_bytes
        self._peak_offloaded_bytes = sum(self._offloaded_sizes.values())
        return peak

    def _forget(self, key: int) -> None:
        self._offloaded_sizes.pop(key, None)
        self.live_bytes -= self._sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.ops.prim.device.default:
            return func(*args)
        inputs = _tensors((args, kwargs))
        if any(map(_is_meta, inputs)):
            # The task made it while it built its networks, and no module lists it.
            args, kwargs = tree_map_only(torch.Tensor, self._fake_if_meta, (args, kwargs))
            inputs = _tensors((args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")

        allocates = not all(returned.alias_info for returned in func._schema.returns)
        if not any(isinstance(tensor, FakeTensor) for tensor in inputs):
            result = self._compute_if_small(func, args, kwargs) if allocates else func(*args, **kwargs)
        elif func is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point():
            # As when a loss is logged. A whole number or a truth value would decide a shape or a branch.
            return 1.0
        else:
            with self._fake_mode:
                result = func(*args, **kwargs)

        if allocates:
            input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
            for tensor in _tensors(result):
                if id(tensor.untyped_storage()) not in input_storages:
                    self.track(tensor)
        return result

    def _fake_if_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.fake_like(tensor) if _is_meta(tensor) else tensor

    def _compute_if_small(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # An operation whose result's size depends on the values has no fake form.
        with suppress(RuntimeError), self._fake_mode:
            fake = func(*args, **kwargs)
            if any(tensor.numel() * tensor.itemsize > _LARGEST_REAL_BYTES for tensor in _tensors(fake)):
                return fake
        return func(*args, **kwargs)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_meta(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and tensor.is_meta
