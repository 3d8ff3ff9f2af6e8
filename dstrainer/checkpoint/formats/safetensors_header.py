"""The byte layout of a safetensors file, for streaming: the library itself wants every tensor in memory at once."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dstrainer.checkpoint.ranged_file import LocalFile, StoredFile
from dstrainer.errors import DamagedCheckpointError, UserError

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
_PREFIX_BYTES = 8
_METADATA = "__metadata__"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Entry:
    """One stored tensor. `start` and `stop` are offsets from the beginning of the file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int


@dataclass(frozen=True)
class Header:
    """`entries` are in file order, and cover the file from `data_start` to its end."""

    data_start: int
    metadata: dict[str, str]
    entries: dict[str, Entry]


def header_bytes(entries: Sequence[tuple[str, torch.dtype, tuple[int, ...]]], metadata: dict[str, str]) -> bytes:
    """The beginning of a file whose tensors the caller then writes, in the order of `entries`."""
    described: dict[str, Any] = {_METADATA: metadata}
    offset = 0
    for name, dtype, shape in entries:
        if dtype not in _DTYPE_NAMES:
            raise UserError(f"Tensor {name} has dtype {dtype}, which safetensors cannot hold. Cast it to another.")
        if name in described:
            raise ValueError(f"The name {name} is taken")
        stop = offset + math.prod(shape) * dtype.itemsize
        described[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [offset, stop]}
        offset = stop
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _PREFIX_BYTES)
    return len(text).to_bytes(_PREFIX_BYTES, "little") + text


def read_header(source: Path | StoredFile) -> Header:
    """Read a file's header. Raises DamagedCheckpointError unless its entries cover the file exactly."""
    file = LocalFile(source) if isinstance(source, Path) else source
    size = file.size()
    length = int.from_bytes(file.read(min(size, _PREFIX_BYTES)), "little")
    try:
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"it does not begin with a safetensors header of at most {MAX_HEADER_BYTES} bytes")
        if _PREFIX_BYTES + length > size:
            raise ValueError("it is cut short within its header")
        header = _parse(file.read(length, _PREFIX_BYTES))
        _check_coverage(header, size)
    except ValueError as error:
        raise DamagedCheckpointError(f"{file.path} is damaged: {error}. Restore it from a copy.") from error
    return header


def _parse(text: bytes) -> Header:
    data_start = _PREFIX_BYTES + len(text)
    try:
        described = json.loads(text)
        metadata = dict(described.pop(_METADATA, None) or {})
        entries = {name: _entry(fields, data_start) for name, fields in described.items()}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"its header is not a valid list of tensors ({error!r})") from error
    in_file_order = sorted(entries.items(), key=lambda item: (item[1].start, item[1].stop))
    return Header(data_start, metadata, dict(in_file_order))


def _entry(fields: dict[str, Any], data_start: int) -> Entry:
    shape = tuple(fields["shape"])
    start, stop = fields["data_offsets"]
    if not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, stop)):
        raise ValueError("a size is not a natural number")
    return Entry(_DTYPES[fields["dtype"]], shape, data_start + start, data_start + stop)


def _check_coverage(header: Header, size: int) -> None:
    position = header.data_start
    for name, entry in header.entries.items():
        expected_bytes = math.prod(entry.shape) * entry.dtype.itemsize
        if entry.start != position or entry.stop - entry.start != expected_bytes:
            raise ValueError(f"the place of tensor {name} does not fit its shape and its neighbours")
        position = entry.stop
    if size < position:
        raise ValueError(f"it is cut short and has {size} bytes instead of {position}")
    if size > position:
        raise ValueError(f"it has {size} bytes instead of {position}")
