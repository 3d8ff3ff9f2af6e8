"""index.json: what a checkpoint holds and where. docs/checkpoint-format.md describes it."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath
from typing import Any

import torch
import xxhash

from dstrainer.checkpoint.formats.native.shard_file import FileRecord
from dstrainer.checkpoint.location import Location
from dstrainer.checkpoint.ranged_file import StoredFile, damaged
from dstrainer.checkpoint.run_state import RunState
from dstrainer.errors import UserError
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.keys import split_key
from dstrainer.version import __version__

INDEX_NAME = "index.json"
FORMAT = "dstrainer"
VERSION = 1
MAX_INDEX_BYTES = 1 << 28

_NO_CHECKSUM = "0" * 16
_CHECKSUM = re.compile(rb'"checksum": "([0-9a-f]{16})"')

# (first rank, number of ranks, elements on each): a tensor's pieces in order. Few, however many ranks there are.
Runs = list[tuple[int, int, int]]


@dataclass
class Index:
    step: int
    world_size: int
    stage: int
    tensors: dict[str, TensorInfo]
    # For each section (master, optimizer, ema, frozen, buffers), the runs of each of its tensors.
    sections: dict[str, dict[str, Runs]]
    files: dict[str, FileRecord]
    run_state: RunState


def shard_name(section: str, rank: int) -> str:
    return f"{section}-{rank:05d}.safetensors"


def to_runs(key: str, pieces: Iterable[tuple[int, int, int]], numel: int) -> Runs:
    """Compress (offset, length, rank) pieces into runs. They must cover the tensor exactly once."""
    runs: Runs = []
    covered = 0
    for offset, length, rank in sorted(pieces):
        if offset != covered:
            raise RuntimeError(f"The ranks' pieces of {key} leave a gap or overlap at element {covered}.")
        covered += length
        if runs:
            first_rank, rank_count, run_length = runs[-1]
            if rank == first_rank + rank_count and length == run_length:
                runs[-1] = (first_rank, rank_count + 1, length)
                continue
        runs.append((rank, 1, length))
    if covered != numel:
        raise RuntimeError(f"The ranks hold {covered} of the {numel} elements of {key}.")
    return runs


def overlaps(runs: Runs, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """For each stored piece that the range touches: its rank, its offset, and the start and stop of the overlap."""
    run_offset = 0
    for first_rank, rank_count, length in runs:
        first_piece = max(0, (start - run_offset) // length)
        end_piece = min(rank_count, (stop - run_offset + length - 1) // length)
        for number in range(first_piece, end_piece):
            offset = run_offset + number * length
            yield first_rank + number, offset, max(start, offset), min(stop, offset + length)
        run_offset += rank_count * length


def encode_index(index: Index) -> bytes:
    """Encode it as JSON with one top-level key a line. The checksum is of the text with zeros in its place."""
    content = asdict(index)
    content["run_state"] = index.run_state.to_json()
    for info in content["tensors"].values():
        info["dtype"] = str(info["dtype"]).removeprefix("torch.")
    head = {"format": FORMAT, "version": VERSION, "checksum": _NO_CHECKSUM, "written_by": __version__}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (head | content).items())
    text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    return text.replace(_NO_CHECKSUM.encode(), xxhash.xxh3_64_hexdigest(text).encode(), 1)


def index_bytes(file: StoredFile) -> bytes:
    """Read an index file without decoding it."""
    size = file.size()
    if size > MAX_INDEX_BYTES:
        raise damaged(file.path, f"it is larger than the limit of {MAX_INDEX_BYTES} bytes")
    return file.read(size)


def read_index(file: StoredFile) -> Index:
    return decode_index(index_bytes(file), file.path)


def decode_index(text: bytes, path: Location) -> Index:
    """Decode and check an index. `path` is for messages."""
    try:
        content = json.loads(text)
        _check_version(path, content)
        index = _decode(content)
        _check_names(path, index)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise damaged(path, f"it is not a valid index ({type(error).__name__}: {error})") from None
    if not _matches_checksum(text):
        raise damaged(path, "its content does not match its checksum")
    return index


def _matches_checksum(text: bytes) -> bool:
    stated = _CHECKSUM.search(text)
    if not stated:
        return False
    blanked = text.replace(stated[1], _NO_CHECKSUM.encode(), 1)
    return xxhash.xxh3_64_hexdigest(blanked) == stated[1].decode()


def _check_version(path: Location, content: dict[str, Any]) -> None:
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']!r}")
    if content["version"] > VERSION:
        raise UserError(
            f"{path} has checkpoint format version {content['version']}, and dstrainer {__version__} reads "
            f"versions up to {VERSION}. Upgrade dstrainer."
        )


def _decode(content: dict[str, Any]) -> Index:
    def tensor(info: dict[str, Any]) -> TensorInfo:
        converted = {
            "shape": tuple(info["shape"]),
            "aliases": tuple(info["aliases"]),
            "dtype": vars(torch)[info["dtype"]],
        }
        return TensorInfo(**info | converted)

    return Index(
        step=content["step"],
        world_size=content["world_size"],
        stage=content["stage"],
        tensors={key: tensor(info) for key, info in content["tensors"].items()},
        sections=content["sections"],
        files={name: FileRecord(**record) for name, record in content["files"].items()},
        run_state=RunState.from_json(content["run_state"]),
    )


def _check_names(path: Location, index: Index) -> None:
    """Refuse file and network names that lead out of the folder. They become paths, here and in an export."""
    networks = set()
    for key, info in index.tensors.items():
        for name in (key, *info.aliases):
            networks.add(split_key(name)[0])
    for name in (*index.files, *networks):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise damaged(path, f"it points outside its folder, at {name!r}")
