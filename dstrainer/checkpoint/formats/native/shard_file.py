"""One rank's safetensors file, with a checksum for each MiB so that a range can be checked without the rest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash

from dstrainer.checkpoint.formats.safetensors_header import header_bytes, read_header
from dstrainer.checkpoint.originals import Unrounded
from dstrainer.checkpoint.ranged_file import StoredFile, damaged
from dstrainer.tensors.raw_bytes import as_bytes
from dstrainer.tensors.values import Values

# The bytes under one checksum.
CHUNK = 1 << 20
# The bytes that are copied or verified at once.
_WINDOW = 16 * CHUNK
# The name of the tensor that holds the checksums. It comes first in the file.
_TABLE = "checksums"

# What is no tensor gives its values as `windows` in host memory.
Saved = torch.Tensor | Unrounded | Values


@dataclass(frozen=True)
class FileRecord:
    """What the index says about one file.

    For a shard, `checksum` covers the header and the table of checksums, and through them every byte.
    """

    size: int
    checksum: str

    @classmethod
    def of(cls, content: bytes) -> "FileRecord":
        return cls(len(content), xxhash.xxh3_64_hexdigest(content))


def write_shard(path: Path, tensors: Mapping[str, Saved]) -> FileRecord:
    """Stream live tensors to the file. The caller flushes it."""
    # Wide types go first, which aligns every tensor.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    chunks = sum(_chunk_count(tensor.nbytes) for tensor in tensors.values())
    entries = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in ordered]
    header = header_bytes([(_TABLE, torch.uint64, (chunks,)), *entries], {})
    checksums = []
    with path.open("xb") as file:
        # The header and the table are written last, once the checksums are known.
        file.seek(len(header) + torch.uint64.itemsize * chunks)
        for window in host_windows(tensor for _, tensor in ordered):
            checksums += _checksums(window)
            file.write(window)
        size = file.tell()
        prefix = header + np.array(checksums, dtype="<u8").tobytes()
        file.seek(0)
        file.write(prefix)
    return FileRecord(size, FileRecord.of(prefix).checksum)


def host_windows(tensors: Iterator[Saved]) -> Iterator[memoryview]:
    """Yield the tensors' bytes in order, a window at a time.

    Those on a device pass through one pinned buffer, on a stream of their own.
    """
    staging = None
    stream = None
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            yield from map(as_bytes, tensor.windows())
            continue
        if tensor.device.type == "cpu":
            content = as_bytes(tensor)
            for start in range(0, len(content), _WINDOW):
                yield content[start : start + _WINDOW]
            continue
        if staging is None or stream is None:
            stream = torch.Stream(tensor.device)
            with stream:
                staging = torch.empty(_WINDOW, dtype=torch.uint8, pin_memory=True)
        for window in tensor.reshape(-1).view(torch.uint8).split(_WINDOW):
            with stream:
                staging[: window.numel()].copy_(window)
            yield as_bytes(staging[: window.numel()])


def _chunk_count(size: int) -> int:
    return (size + CHUNK - 1) // CHUNK


def _checksums(content: memoryview) -> list[int]:
    return [xxhash.xxh3_64_intdigest(content[start : start + CHUNK]) for start in range(0, len(content), CHUNK)]


def check_size(file: StoredFile, record: FileRecord) -> None:
    size = file.size()
    if size != record.size:
        cause = "is cut short" if size < record.size else "is too long"
        raise damaged(file.path, f"it {cause}, with {size} bytes instead of {record.size}")


def checked_span(size: int, start: int, stop: int) -> tuple[int, int]:
    """The bytes of a tensor of that size that have to be read for a range of them to be checked."""
    return start // CHUNK * CHUNK, min(size, _chunk_count(stop) * CHUNK)


class ShardReader:
    """Reads ranges of a shard's tensors, and checks them against its table of checksums."""

    def __init__(self, file: StoredFile, record: FileRecord) -> None:
        self._file = file
        check_size(file, record)
        header = read_header(file)
        self._entries = dict(header.entries)
        table = self._entries.pop(_TABLE, None)
        prefix = file.read(table.stop if table else 0)
        if FileRecord.of(prefix).checksum != record.checksum:
            raise damaged(file.path, "its checksum is not the index's, so it was altered or belongs to another save")
        self._checksums = np.frombuffer(prefix, dtype="<u8", offset=header.data_start)
        # Where each tensor's checksums begin in the table.
        self._first_chunk: dict[str, int] = {}
        self._states: dict[str, list[str]] = defaultdict(list)
        chunk = 0
        for name, entry in self._entries.items():
            self._first_chunk[name] = chunk
            chunk += _chunk_count(entry.stop - entry.start)
            key, _, state = name.rpartition(":")
            self._states[key].append(state)

    def state_names(self, key: str) -> list[str]:
        """The names of a parameter's optimizer state tensors, which are stored as `key:name`."""
        return self._states[key]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """Read and check a flat range of the tensor."""
        if name not in self._entries:
            raise damaged(self._file.path, f"it lacks {name}, which the index places there")
        entry = self._entries[name]
        size = entry.stop - entry.start
        itemsize = entry.dtype.itemsize
        start_byte = start * itemsize
        stop_byte = size if stop is None else stop * itemsize

        span_start, span_stop = checked_span(size, start_byte, stop_byte)
        values = torch.empty((span_stop - span_start) // itemsize, dtype=entry.dtype)
        content = as_bytes(values)
        self._file.read_into(content, entry.start + span_start)

        found = _checksums(content)
        first_chunk = self._first_chunk[name] + span_start // CHUNK
        expected = self._checksums[first_chunk : first_chunk + len(found)].tolist()
        if found != expected:
            raise damaged(self._file.path, f"the bytes of {name} do not match their checksum")
        return values[(start_byte - span_start) // itemsize : (stop_byte - span_start) // itemsize]

    def verify(self) -> None:
        """Read and check every tensor."""
        for name, entry in self._entries.items():
            numel = (entry.stop - entry.start) // entry.dtype.itemsize
            window = _WINDOW // entry.dtype.itemsize
            for start in range(0, numel, window):
                self.read(name, start, min(numel, start + window))
