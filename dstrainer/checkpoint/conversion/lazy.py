"""Apply a function that splits, joins and renames tensors, without holding them.

The function is traced on the meta device. An output that consists of ranges of the inputs is read straight from
them. Any other, such as a transposed one, is made by running the function on just the inputs that it depends on.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dstrainer.checkpoint.source import Source

Conversion = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]

# A checkpoint is checked a MiB at a time, so many short ranges cost more than reading the tensor whole.
_FEW_RANGES = 64
_LONG_RANGE = 1 << 16
# They may copy a tensor, and keep the order of its elements.
_COPIES = ("clone", "contiguous", "flatten", "reshape")
_JOINS = ("cat", "stack")


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that is read by flat ranges. The caller must not write to what it reads."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, int], torch.Tensor]

    @classmethod
    def in_source(cls, source: Source, key: str, *, ema: bool = False) -> "LazyTensor":
        info = source.tensors[key]
        return cls(info.shape, info.dtype, functools.partial(source.read, key, ema=ema))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> torch.Tensor:
        return self.read(0, self.numel).reshape(self.shape)


def convert_lazily(conversion: Conversion, inputs: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The conversion's outputs. An input that is only renamed comes out as the same object."""
    tracer = _Tracer()
    placeholders = {name: tracer.placeholder(name, tensor) for name, tensor in inputs.items()}
    unchanged = {placeholders[name]: tensor for name, tensor in inputs.items()}
    with tracer:
        traced = conversion(placeholders)
    replays: dict[frozenset[str], _Replay] = {}
    outputs = {}
    for name, tensor in traced.items():
        if tensor in unchanged:
            outputs[name] = unchanged[tensor]
            continue
        ranges = tracer.ranges_of(tensor)
        if ranges:
            outputs[name] = LazyTensor(tuple(tensor.shape), tensor.dtype, _Joined(ranges).read)
            continue
        needed = tracer.inputs_of(tensor)
        replay = replays.setdefault(needed, _Replay(conversion, {each: inputs[each] for each in needed}))
        outputs[name] = LazyTensor(tuple(tensor.shape), tensor.dtype, functools.partial(replay.read, name))
    return outputs


def forget_assembled() -> None:
    """Free the outputs that are kept between reads. Call after a round of reading."""
    _latest_outputs.cache_clear()


class _Range(NamedTuple):
    tensor: LazyTensor
    start: int
    stop: int


class _Joined:
    """Ranges of the inputs, one after the other."""

    def __init__(self, ranges: list[_Range]) -> None:
        self._ranges = ranges
        self._ends = list(itertools.accumulate(each.stop - each.start for each in ranges))

    def cut(self, start: int, stop: int) -> Iterator[_Range]:
        """The ranges that hold these elements."""
        index = bisect.bisect_right(self._ends, start)
        while start < stop:
            tensor, _, range_stop = self._ranges[index]
            shift = range_stop - self._ends[index]
            end = min(stop, self._ends[index])
            yield _Range(tensor, start + shift, end + shift)
            start = end
            index += 1

    def read(self, start: int, stop: int) -> torch.Tensor:
        parts = [tensor.read(first, end) for tensor, first, end in self.cut(start, stop)]
        if not parts:
            return torch.empty(0, dtype=self._ranges[0].tensor.dtype)
        return parts[0] if len(parts) == 1 else torch.cat(parts)


@dataclass(frozen=True, eq=False)
class _Replay:
    """Outputs that are made by running the conversion on real values."""

    conversion: Conversion
    inputs: dict[str, LazyTensor]

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        return _latest_outputs(self)[name][start:stop]


@functools.lru_cache(maxsize=1)
def _latest_outputs(replay: _Replay) -> dict[str, torch.Tensor]:
    forget_assembled()
    values = {name: tensor.whole() for name, tensor in replay.inputs.items()}
    return {name: tensor.reshape(-1) for name, tensor in replay.conversion(values).items()}


@dataclass
class _Storage:
    """What a meta tensor that is no view would hold."""

    inputs: frozenset[str]
    # None if it is anything but ranges of the inputs.
    content: _Joined | None


class _Tracer(TorchFunctionMode):
    """Follows where the elements of meta tensors come from. A view is understood from its base and its strides."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[torch.Tensor, _Storage] = {}

    def placeholder(self, name: str, tensor: LazyTensor) -> torch.Tensor:
        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        self._storages[meta] = _Storage(frozenset([name]), _Joined([_Range(tensor, 0, tensor.numel)]))
        return meta

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        operands = _tensors_in((args, kwargs))
        if any(operand._version for operand in operands if operand.is_meta):
            raise NotImplementedError(f"{function.__name__} changes a tensor in place")
        for tensor in _tensors_in(result):
            base = _base_of(tensor)
            if base not in self._storages:
                inputs = frozenset().union(*map(self.inputs_of, operands))
                ranges = self._ranges_made_by(function.__name__, args, kwargs or {})
                is_known = bool(ranges) and base.is_contiguous()
                self._storages[base] = _Storage(inputs, _Joined(ranges) if is_known else None)
        return result

    def inputs_of(self, tensor: torch.Tensor) -> frozenset[str]:
        storage = self._storages.get(_base_of(tensor))
        return storage.inputs if storage else frozenset()

    def ranges_of(self, tensor: torch.Tensor) -> list[_Range]:
        """The ranges of the inputs that a tensor consists of. Empty if it is something else, or they are too many."""
        storage = self._storages.get(_base_of(tensor))
        if storage is None or storage.content is None or tensor.dtype != _base_of(tensor).dtype:
            return []
        # The last dimensions are contiguous, and each index into the others begins a range.
        outer = list(zip(tensor.shape, tensor.stride(), strict=True))
        length = 1
        while outer and (outer[-1][0] == 1 or outer[-1][1] == length):
            length *= outer.pop()[0]
        if not _is_worth_streaming(tensor.numel(), length):
            return []
        ranges: list[_Range] = []
        for steps in itertools.product(*([index * stride for index in range(size)] for size, stride in outer)):
            start = int(tensor.storage_offset()) + sum(steps)
            ranges += storage.content.cut(start, start + length)
        return ranges

    def _ranges_made_by(self, function: str, args: Any, kwargs: dict[str, Any]) -> list[_Range]:
        if function in _COPIES:
            return self.ranges_of(args[0])
        if function in _JOINS and args:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if dim < 0:
                dim += args[0][0].dim() + (function == "stack")
            return self._ranges_of_join(args[0], dim)
        return []

    def _ranges_of_join(self, parts: list[torch.Tensor], dim: int) -> list[_Range]:
        """For each index into the dimensions before `dim`, a block of each part."""
        blocks = math.prod(parts[0].shape[:dim])
        joined = []
        for part in parts:
            own = self.ranges_of(part)
            if not own or part.dtype != parts[0].dtype:
                return []
            length = part.numel() // blocks
            if not _is_worth_streaming(part.numel(), length):
                return []
            joined.append((_Joined(own), length))
        ranges: list[_Range] = []
        for block in range(blocks):
            for content, length in joined:
                ranges += content.cut(block * length, (block + 1) * length)
        return ranges


def _is_worth_streaming(numel: int, range_length: int) -> bool:
    return range_length >= _LONG_RANGE or numel <= _FEW_RANGES * range_length


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
