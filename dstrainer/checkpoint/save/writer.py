"""Write one checkpoint, on all ranks together."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from dstrainer.checkpoint.directory import CheckpointDir
from dstrainer.checkpoint.formats.native.index import (
    INDEX_NAME,
    Index,
    Runs,
    decode_index,
    encode_index,
    shard_name,
    to_runs,
)
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.formats.native.shard_file import (
    FileRecord,
    ShardReader,
    check_size,
    host_windows,
    write_shard,
)
from dstrainer.checkpoint.location import join
from dstrainer.checkpoint.originals import Original, Unrounded, loses_bits
from dstrainer.checkpoint.ranged_file import LocalFile
from dstrainer.checkpoint.storage.disk_groups import DiskGroups
from dstrainer.checkpoint.store import without_peer_files
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import TrainingError, UserError
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.keys import split_key
from dstrainer.utils.atomic_files import flush

logger = logging.getLogger(__name__)


@dataclass
class Piece:
    """A range of one tensor, and the live tensors that a section stores for it, by their names in the file."""

    key: str
    offset: int
    length: int
    tensors: Mapping[str, torch.Tensor]

    @classmethod
    def of(cls, key: str, offset: int, values: torch.Tensor) -> "Piece":
        return cls(key, offset, values.numel(), {key: values})


@dataclass
class Snapshot:
    """One rank's part of a checkpoint. All but `sections` are copies."""

    step: int
    stage: int
    tensors: dict[str, TensorInfo]
    sections: dict[str, list[Piece]]
    frozen: list[Piece]
    buffers: list[Piece]
    run_state: dict[str, Any]
    # The networks that keep an average.
    averaged: Collection[str]
    originals: Mapping[str, Original]


@dataclass
class StoredFrozen:
    """A checkpoint whose frozen weights are this rank's for as long as they have this digest."""

    checkpoint: Checkpoint
    digest: str


def digest_of(pieces: list[Piece]) -> str:
    digest = xxhash.xxh3_128()
    for window in host_windows(tensor for piece in pieces for tensor in piece.tensors.values()):
        digest.update(window)
    return digest.hexdigest()


def digest_over_ranks(own: str, world: HostGroup) -> str:
    return xxhash.xxh3_128_hexdigest("".join(world.all_gather(own)).encode())


def _frozen(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    return {key: info for key, info in tensors.items() if info.role == "frozen"}


class CheckpointWriter:
    """Every phase ends with the ranks agreeing on its outcome, so a failure on one is raised on all."""

    def __init__(
        self,
        checkpoint_dir: CheckpointDir,
        disks: DiskGroups,
        world: HostGroup,
        snapshot: Snapshot,
        assets: Mapping[str, bytes],
    ) -> None:
        self._checkpoint_dir, self._world, self._snapshot, self._assets = checkpoint_dir, world, snapshot, assets
        self._disks = disks
        self._folder = checkpoint_dir.partial(snapshot.step)
        self._files: dict[str, FileRecord] = {}
        self._ranges: dict[str, list[tuple[str, int, int]]] = {}
        self._linked: Index | None = None
        self._originals: dict[str, list[Original]] = {}

    def write(self, previous: StoredFrozen | None, on_streamed: Callable[[], None]) -> StoredFrozen:
        """`on_streamed` is called as soon as the live masters, moments and averages may change again."""
        self._find_originals(previous)
        try:
            with self._phase():
                self._folder.mkdir(parents=True, exist_ok=True)
                frozen_digest = digest_of(self._snapshot.frozen)
                buffers_digest = digest_of(self._snapshot.buffers)
            digests = self._world.all_gather((buffers_digest, self._is_stored(previous, frozen_digest)))
            reusable = previous if all(unchanged for _, unchanged in digests) else None
            self._snapshot.run_state["frozen_digest"] = digest_over_ranks(frozen_digest, self._world)
            with self._phase():
                self._stream(with_frozen=reusable is None)
                on_streamed()
                if self._world.is_main or buffers_digest != digests[0][0]:
                    self._write_section("buffers", self._snapshot.buffers, placed=self._world.is_main)
            if reusable:
                self._reuse_frozen(reusable.checkpoint)
            index = self._commit()
        except TrainingError:
            if self._disks.is_leader:
                shutil.rmtree(self._folder, ignore_errors=True)
            raise
        return StoredFrozen(self._open_committed(index), frozen_digest)

    @contextmanager
    def _phase(self) -> Iterator[None]:
        with self._world.sharing_errors():
            try:
                yield
            except Exception as error:
                raise TrainingError(
                    f"Saving {self._checkpoint_dir.checkpoint(self._snapshot.step)} failed on rank {self._world.rank}: {error}. "
                    "Earlier checkpoints are whole. Correct the cause, and run the same command to resume."
                ) from error

    def _find_originals(self, previous: StoredFrozen | None) -> None:
        """Of frozen weights and buffers in 16 bits, which are then stored in fp32."""
        tensors = self._snapshot.tensors
        # Ranks do not lend each other files during a save.
        earlier = previous and without_peer_files(previous.checkpoint)
        for key, info in tensors.items():
            found = [self._snapshot.originals[key]] if key in self._snapshot.originals else []
            if earlier and key in earlier.tensors:
                found.insert(0, Original.in_source(earlier, key))
            found = [each for each in found if loses_bits(each.dtype, info.dtype)]
            if found:
                self._originals[key] = found
                tensors[key] = replace(info, dtype=torch.float32)

    def _is_stored(self, previous: StoredFrozen | None, digest: str) -> bool:
        """The dtype may differ: weights that were stored in a wider one stay in it."""
        if previous is None or previous.digest != digest:
            return False
        return _frozen(previous.checkpoint.tensors).keys() == _frozen(self._snapshot.tensors).keys()

    def _stream(self, *, with_frozen: bool) -> None:
        for section, pieces in self._snapshot.sections.items():
            self._write_section(section, pieces)
        if with_frozen:
            self._write_section("frozen", self._snapshot.frozen)

    def _write_section(self, section: str, pieces: list[Piece], *, placed: bool = True) -> None:
        self._ranges[section] = [(piece.key, piece.offset, piece.length) for piece in pieces if placed and piece.length]
        if pieces:
            name = shard_name(section, self._world.rank)
            tensors: dict[str, torch.Tensor | Unrounded] = {}
            for piece in pieces:
                tensors |= piece.tensors
                if piece.key in self._originals:
                    tensors[piece.key] = Unrounded(piece.tensors[piece.key], piece.offset, self._originals[piece.key])
            self._files[name] = write_shard(self._folder / name, tensors)

    def _reuse_frozen(self, previous: Checkpoint) -> None:
        """Hard links store the bytes once and leave each checkpoint complete. Damage must not travel along them."""
        names = [name for name in previous.index.files if name.startswith("frozen-")]
        mine = {name: previous.index.files[name] for name in self._disks.my_share(names)}
        mine = {name: record for name, record in mine.items() if previous.has_local_file(name)}
        failure = None
        try:
            for name, record in mine.items():
                (self._folder / name).hardlink_to(join(previous.path, name))
                ShardReader(LocalFile(self._folder / name), record).verify()
        except (OSError, UserError) as error:
            failure = str(error)
        outcomes = self._world.all_gather((failure, set(mine)))
        failures = [failure for failure, _ in outcomes if failure]
        failures += [f"{name} is on no disk of this job" for name in set(names).difference(*(n for _, n in outcomes))]
        if not failures:
            self._files |= mine
            self._linked = previous.index
            return
        logger.warning(
            "Writing the frozen weights again, since those of %s cannot be reused: %s", previous.path, failures[0]
        )
        with self._phase():
            for name in mine:
                (self._folder / name).unlink(missing_ok=True)
        with self._phase():
            self._write_section("frozen", self._snapshot.frozen)

    def _commit(self) -> bytes:
        """Every disk gets the whole index, and none commits before all are ready."""
        with self._phase():
            for name, record in self._files.items():
                flush(self._folder / name)
                check_size(LocalFile(self._folder / name), record)
        parts, index = self._world.gather((self._files, self._ranges)), b""
        with self._phase():
            if self._world.is_main:
                files = {name: record for records, _ in parts for name, record in records.items()}
                index = encode_index(self._index(files | self._write_assets(), [ranges for _, ranges in parts]))
        index = self._world.broadcast(index)
        with self._phase():
            if self._disks.is_leader:
                self._write_file(INDEX_NAME, index)
        with self._phase():
            if self._disks.is_leader:
                self._checkpoint_dir.commit(self._snapshot.step)
        return index

    def _write_assets(self) -> dict[str, FileRecord]:
        for name, content in self._assets.items():
            self._write_file(name, content)
        for folder in {self._folder / parent for name in self._assets for parent in Path(name).parents}:
            flush(folder)
        return {name: FileRecord.of(content) for name, content in self._assets.items()}

    def _write_file(self, name: str, content: bytes) -> None:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        flush(path)

    def _index(self, files: dict[str, FileRecord], ranges: list[dict[str, list[tuple[str, int, int]]]]) -> Index:
        snapshot = self._snapshot
        sections: dict[str, dict[str, Runs]] = {}
        for section in ranges[0]:
            pieces = defaultdict(list)
            for rank, of_rank in enumerate(ranges):
                for key, offset, length in of_rank.get(section, []):
                    pieces[key].append((offset, length, rank))
            role = {"frozen": "frozen", "buffers": "buffer"}.get(section, "trained")
            expected = {key: info for key, info in snapshot.tensors.items() if info.role == role}
            if section == "ema":
                expected = {key: info for key, info in expected.items() if split_key(key)[0] in snapshot.averaged}
            sections[section] = {key: to_runs(key, pieces[key], info.numel) for key, info in expected.items()}
        if self._linked:
            sections["frozen"] = self._linked.sections["frozen"]
            snapshot.tensors |= _frozen(self._linked.tensors)
        files = dict(sorted(files.items()))
        return Index(
            snapshot.step, self._world.size, snapshot.stage, snapshot.tensors, sections, files, snapshot.run_state
        )

    def _open_committed(self, index: bytes) -> Checkpoint:
        """Reading the index back proves that it opens before any older checkpoint is pruned."""
        folder = self._checkpoint_dir.checkpoint(self._snapshot.step)
        with self._phase():
            if self._disks.is_leader:
                Checkpoint.open(folder)
        return Checkpoint.of(folder, decode_index(index, folder / INDEX_NAME), {})
