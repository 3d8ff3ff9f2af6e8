"""A source whose tensors are joined, on request, from pieces of flat arrays in other programs' files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from dstrainer.checkpoint.formats.hf_files import CONFIG, read_assets, read_file_names
from dstrainer.checkpoint.formats.safe_pickle import verify_pickle
from dstrainer.checkpoint.source import Source
from dstrainer.optim.moments import Encoding, Moments
from dstrainer.tensors.info import Role, TensorInfo
from dstrainer.tensors.keys import DEFAULT_NETWORK, split_key, tensor_key

# Gives the elements from `start` to `stop` of a flat array.
Reader = Callable[[int, int], torch.Tensor]


@dataclass(frozen=True)
class FlatArray:
    """Weights, with Adam's two moments for them if there are any: a rank's partition of a group, or one tensor."""

    read: Reader
    dtype: torch.dtype
    moments: tuple[Reader, Reader] | None = None
    optimizer_step: int = 0


class Piece(NamedTuple):
    """A range of a flat array."""

    array: FlatArray
    start: int
    length: int


@dataclass(frozen=True)
class Stored:
    """A tensor as consecutive pieces. There is at least one, even for a tensor without elements."""

    shape: tuple[int, ...]
    role: Role
    pieces: list[Piece]
    # Optimizer state that was saved for this tensor, and not for its flat arrays, in consecutive pieces.
    moments: list[Moments] | None = None


def reader_of(tensor: torch.Tensor) -> Reader:
    return lambda start, stop: tensor.detach().to_dense().reshape(-1)[start:stop]


def piece_of(tensor: torch.Tensor, length: int) -> Piece:
    """The tensor's first `length` elements."""
    return Piece(FlatArray(reader_of(tensor), tensor.dtype), 0, length)


def stored_whole(tensor: torch.Tensor, role: Role) -> Stored:
    return Stored(tuple(tensor.shape), role, [piece_of(tensor, tensor.numel())])


def memory_identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """A key that is equal for the tensors of one file that were the same memory when it was saved."""
    address = tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
    if not address:
        return (id(tensor),)
    return (address, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)


@dataclass(kw_only=True)
class PiecedSource(Source):
    """A source of one network, whose tensors are joined from pieces.

    `stored` and `ties` (from an alias to the name that is stored) use names without a network.
    """

    path: Path
    stored: dict[str, Stored]
    ties: dict[str, str]
    paths: list[Path]
    # Where config and tokenizer files may lie. A later folder wins.
    asset_folders: list[Path]
    tensors: dict[str, TensorInfo] = field(init=False)

    def __post_init__(self) -> None:
        aliases: dict[str, list[str]] = {}
        for alias, name in self.ties.items():
            aliases.setdefault(name, []).append(tensor_key(DEFAULT_NETWORK, alias))
        self.tensors = {
            tensor_key(DEFAULT_NETWORK, name): _describe(stored, tuple(aliases.get(name, ())))
            for name, stored in self.stored.items()
        }

    def read(self, key: str, start: int, stop: int, *, ema: bool = False) -> torch.Tensor:
        if ema and self.tensors[key].role == "trained":
            raise ValueError(f"{self.path} has no EMA weights")
        parts = [array.read(first, last) for array, first, last in self._overlaps(key, start, stop)]
        if not parts:
            return torch.empty(0, dtype=self.tensors[key].dtype)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def read_moments(self, key: str, start: int, stop: int) -> list[Moments]:
        own = self.stored[split_key(key)[1]].moments
        if own is not None:
            touched = [piece for piece in own if piece.offset < stop and start < piece.stop]
            return [piece.narrow(max(start, piece.offset), min(stop, piece.stop)) for piece in touched]
        pieces = []
        for array, first, last in self._overlaps(key, start, stop):
            if array.moments is None:
                raise KeyError(key)
            read_exp_avg, read_exp_avg_sq = array.moments
            exp_avg = read_exp_avg(first, last).float()
            exp_avg_sq = read_exp_avg_sq(first, last).float()
            pieces.append(Moments("fp32", start, last - first, {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}))
            start += last - first
        return pieces

    def assets(self, network: str) -> dict[str, bytes]:
        assets: dict[str, bytes] = {}
        for folder in self.asset_folders:
            assets |= read_assets(folder)
        return assets

    def file_names(self, network: str) -> list[str] | None:
        with_config = [folder for folder in self.asset_folders if (folder / CONFIG).is_file()]
        return read_file_names(with_config[-1]) if with_config else None

    def files(self) -> list[Path]:
        return self.paths

    def verify(self) -> None:
        for path in self.paths:
            self._verify_file(path)

    def _verify_file(self, path: Path) -> None:
        verify_pickle(path)

    def _overlaps(self, key: str, start: int, stop: int) -> Iterator[tuple[FlatArray, int, int]]:
        """The ranges of the flat arrays that make up this range of the tensor."""
        if not 0 <= start <= stop <= self.tensors[key].numel:
            raise IndexError(f"{key} has no elements {start} to {stop}")
        name = key.removeprefix(tensor_key(DEFAULT_NETWORK, ""))
        offset = 0
        for piece in self.stored[name].pieces:
            first = max(start - offset, 0)
            last = min(stop - offset, piece.length)
            if first < last:
                yield piece.array, piece.start + first, piece.start + last
            offset += piece.length


def _describe(stored: Stored, aliases: tuple[str, ...]) -> TensorInfo:
    first = stored.pieces[0].array
    encoding: Encoding | None = "fp32" if all(piece.array.moments for piece in stored.pieces) else None
    if stored.moments is not None:
        encoding = stored.moments[0].encoding if stored.moments else "fp32"
    return TensorInfo(stored.shape, first.dtype, stored.role, aliases, encoding, first.optimizer_step)
