"""Run torch code without the numbers, and count the bytes that its tensors would hold."""

import operator
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGEST_REAL_BYTES = 1 << 24


class Usage(NamedTuple):
    """Bytes that are alive, both for a run that keeps its activations on the device and for one that offloads them."""

    without_offload: int = 0
    # With offload: what stays on the device, the host's copies, and what torch adds to those when it pins them.
    on_device: int = 0
    on_host: int = 0
    rounding: int = 0


class FakeTensorTracker(TorchDispatchMode):
    """A dispatch mode that computes with fake tensors where it can, and tracks the bytes that are alive.

    A result is fake if one of its inputs is, or if it is large. The rest is computed, so masks, labels and times keep
    their values, and code that looks at them takes the branches of a real run. The fake tensors say that they are on
    the CPU: on the meta device attention would keep the whole matrix of scores.

    `emulates_16_bit` is for a CPU that has no instructions for the run's 16-bit format.
    """

    def __init__(self, *, emulates_16_bit: bool = False) -> None:
        super().__init__()
        self._emulates_16_bit = emulates_16_bit
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        # Both by the id of a storage: its bytes, and how many copies of it offload would hold on the host.
        self._sizes: dict[int, int] = {}
        self._copies: Counter[int] = Counter()
        self.usage = Usage()
        self._peak = Usage()
        # What was offloaded with no computation in between, which is one module's inputs, and the most of that.
        self._input_bytes = 0
        self.largest_input_bytes = 0

    def fake_like(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        with self._fake_mode:
            return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")

    def track(self, tensor: torch.Tensor) -> None:
        """Count the tensor's memory from now until it is freed."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._forget, id(storage))
            self._input_bytes = 0
            self._add(Usage(storage.nbytes(), storage.nbytes()))

    def take_peak(self) -> Usage:
        """The most of each figure since the last call."""
        peak = Usage(*map(max, self._peak, self.usage))
        self._peak = Usage()
        return peak

    def mark_offloaded(self, tensor: torch.Tensor) -> None:
        """Count a copy on the host in the place of the tensor's memory, for as long as this very object lives."""
        key = id(tensor.untyped_storage())
        self._count_copy(key, tensor.nbytes, 1)
        weakref.finalize(tensor, self._count_copy, key, tensor.nbytes, -1)
        self._input_bytes += tensor.nbytes
        self.largest_input_bytes = max(self.largest_input_bytes, self._input_bytes)

    def _count_copy(self, key: int, size: int, change: int) -> None:
        before = self._bytes_on_device(key)
        self._copies[key] += change
        next_power_of_two = 1 << (size - 1).bit_length()
        self._add(Usage(0, self._bytes_on_device(key) - before, change * size, change * (next_power_of_two - size)))

    def _bytes_on_device(self, key: int) -> int:
        return 0 if self._copies[key] else self._sizes.get(key, 0)

    def _forget(self, key: int) -> None:
        on_device = self._bytes_on_device(key)
        self._add(Usage(-self._sizes.pop(key), -on_device))

    def _add(self, change: Usage) -> None:
        self.usage = Usage(*map(operator.add, self.usage, change))
        if max(change) > 0:
            self._peak = Usage(*map(max, self._peak, self.usage))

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
        if self._emulates_16_bit and func is torch.ops.aten.mm.default:
            self._count_fp32_sums(args[0], result)
        return result

    def _count_fp32_sums(self, left: torch.Tensor, product: torch.Tensor) -> None:
        """With a transposed left factor, as for a weight's gradient, torch sums the whole product in an fp32 buffer."""
        if product.itemsize == 2 and not left.is_contiguous():
            size = torch.float32.itemsize * product.numel()
            self._add(Usage(size, size))
            self._add(Usage(-size, -size))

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
