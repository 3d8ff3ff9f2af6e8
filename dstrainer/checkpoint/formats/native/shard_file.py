"""One rank's safetensors file, with a checksum for each MiB so that a range can be checked without the rest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
import xxhash

from dstrainer.checkpoint.formats.safetensors_header import header_bytes, read_header
from dstrainer.checkpoint.originals import Unrounded
from dstrainer.checkpoint.ranged_file import StoredFile, damaged
from dstrainer.tensors.raw_bytes import as_bytes

CHUNK = 1 << 20
_WINDOW = 16 * CHUNK
_TABLE = "checksums"


@dataclass(frozen=True)
class FileRecord:
    """For a shard, `checksum` covers the header and the table of checksums, and through them every byte."""

    size: int
    checksum: str

    @classmethod
    def of(cls, content: bytes) -> "FileRecord":
        return cls(len(content), xxhash.xxh3_64_hexdigest(content))


def write_shard(path: Path, tensors: Mapping[str, torch.Tensor | Unrounded]) -> FileRecord:
    """Stream live tensors to the file. The caller flushes it."""
    # Wide types go first, which aligns every tensor.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    chunks = sum(_chunk_count(tensor.nbytes) for tensor in tensors.values())
    entries = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in ordered]
    header = header_bytes([(_TABLE, torch.uint64, (chunks,)), *entries], {})
    checksums = []
    with path.open("xb") as file:
        file.seek(len(header) + 8 * chunks)
        for window in host_windows(tensor for _, tensor in ordered):
            checksums += _checksums(window)
            file.write(window)
        size = file.tell()
        prefix = header + np.array(checksums, dtype="<u8").tobytes()
        file.seek(0)
        file.write(prefix)
    return FileRecord(size, FileRecord.of(prefix).checksum)


def host_windows(tensors: Iterator[torch.Tensor | Unrounded]) -> Iterator[memoryview]:
    """The tensors' bytes in order. Those on a device pass through one pinned buffer, on a stream of their own."""
    staging = stream = None
    for tensor in tensors:
        if isinstance(tensor, Unrounded):
            yield from map(as_bytes, tensor.windows())
            continue
        if tensor.device.type == "cpu":
            content = as_bytes(tensor)
            yield from (content[start : start + _WINDOW] for start in range(0, len(content), _WINDOW))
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
    return -(-size // CHUNK)


def _checksums(content: memoryview) -> list[int]:
    return [xxhash.xxh3_64_intdigest(content[start : start + CHUNK]) for start in range(0, len(content), CHUNK)]


def check_size(file: StoredFile, record: FileRecord) -> None:
    if (size := file.size()) != record.size:
        cause = "is cut short" if size < record.size else "is too long"
        raise damaged(file.path, f"it {cause}, with {size} bytes instead of {record.size}")


def checked_span(size: int, start: int, stop: int) -> tuple[int, int]:
    """The bytes of a tensor of that size that have to be read for a range of them to be checked."""
    return start // CHUNK * CHUNK, min(size, _chunk_count(stop) * CHUNK)


class ShardReader:
    def __init__(self, file: StoredFile, record: FileRecord) -> None:
        self._file, self._path = file, file.path
        check_size(file, record)
        header = read_header(file)
        self._entries = dict(header.entries)
        table = self._entries.pop(_TABLE, None)
        prefix = file.read(table.stop if table else 0)
        if FileRecord.of(prefix).checksum != record.checksum:
            raise damaged(file.path, "its checksum is not the index's, so it was altered or belongs to another save")
        self._checksums = np.frombuffer(prefix, dtype="<u8", offset=header.data_start)
        counts = (_chunk_count(entry.stop - entry.start) for entry in self._entries.values())
        self._first_chunk = dict(zip(self._entries, accumulate(counts, initial=0), strict=False))
        self._states: dict[str, list[str]] = defaultdict(list)
        for name in self._entries:
            key, _, state = name.rpartition(":")
            self._states[key].append(state)

    def state_names(self, key: str) -> list[str]:
        """Of the tensors that are stored as `key:name`."""
        return self._states[key]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """A flat range of the tensor, checked."""
        if name not in self._entries:
            raise damaged(self._path, f"it lacks {name}, which the index places there")
        entry = self._entries[name]
        size, width = entry.stop - entry.start, entry.dtype.itemsize
        first_byte, end_byte = start * width, size if stop is None else stop * width
        skipped, end = checked_span(size, first_byte, end_byte)
        values = torch.empty((end - skipped) // width, dtype=entry.dtype)
        content = as_bytes(values)
        self._file.read_into(content, entry.start + skipped)
        found = _checksums(content)
        if found != self._checksums[self._first_chunk[name] + skipped // CHUNK :][: len(found)].tolist():
            raise damaged(self._path, f"the bytes of {name} do not match their checksum")
        return values[(first_byte - skipped) // width : (end_byte - skipped) // width]

    def verify(self) -> None:
        for name, entry in self._entries.items():
            count, step = (entry.stop - entry.start) // entry.dtype.itemsize, _WINDOW // entry.dtype.itemsize
            for start in range(0, count, step):
                self.read(name, start, min(count, start + step))
