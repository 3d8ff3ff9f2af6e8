"""Write one checkpoint, on all ranks together."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import xxhash

from dstrainer.checkpoint.directory import CheckpointDir
from dstrainer.checkpoint.formats.native.index import INDEX_NAME, Index, decode_index, encode_index, shard_name
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.formats.native.shard_file import (
    FileRecord,
    Saved,
    ShardReader,
    check_size,
    host_windows,
    write_shard,
)
from dstrainer.checkpoint.location import join
from dstrainer.checkpoint.originals import Original, Unrounded, loses_bits
from dstrainer.checkpoint.ranged_file import LocalFile
from dstrainer.checkpoint.run_state import RunState
from dstrainer.checkpoint.save.sections import WrittenRanges, join_ranges
from dstrainer.checkpoint.storage.disk_groups import DiskGroups
from dstrainer.checkpoint.store import without_peer_files
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import TrainingError, UserError
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.values import InMemory, Values
from dstrainer.utils.atomic_files import flush

logger = logging.getLogger(__name__)


@dataclass
class Piece:
    """A range of one tensor, and the live tensors that a section stores for it, by their names in the file."""

    key: str
    offset: int
    length: int
    tensors: Mapping[str, torch.Tensor | Values]

    @classmethod
    def of(cls, key: str, offset: int, values: Values) -> "Piece":
        return cls(key, offset, values.length, {key: as_saved(values)})


def as_saved(values: Values) -> torch.Tensor | Values:
    """A tensor in memory is written from where it lies, in its own shape."""
    return values.tensor if isinstance(values, InMemory) else values


@dataclass
class Snapshot:
    """One rank's part of a checkpoint. All but `sections` are copies."""

    step: int
    stage: int
    tensors: dict[str, TensorInfo]
    sections: dict[str, list[Piece]]
    frozen: list[Piece]
    buffers: list[Piece]
    run_state: RunState
    # The networks that keep EMA weights.
    averaged: Collection[str]
    originals: Mapping[str, Original]


@dataclass
class StoredFrozen:
    """A checkpoint that holds this rank's frozen weights, for as long as the live ones still have `digest`."""

    checkpoint: Checkpoint
    digest: str


def digest_of(pieces: list[Piece]) -> str:
    """A digest of the pieces' bytes on this rank."""
    digest = xxhash.xxh3_128()
    for window in host_windows(tensor for piece in pieces for tensor in piece.tensors.values()):
        digest.update(window)
    return digest.hexdigest()


def digest_over_ranks(own: str, world: HostGroup) -> str:
    """Combine the digests of all ranks into one. A collective."""
    digests = world.all_gather(own)
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())


def _frozen(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    return {key: info for key, info in tensors.items() if info.role == "frozen"}


class CheckpointWriter:
    """Writes one snapshot into a hidden folder, and commits it by a rename.

    The work is done in phases. Each ends with the ranks agreeing on its outcome, so a failure on one is raised on all.
    """

    def __init__(
        self,
        checkpoint_dir: CheckpointDir,
        disks: DiskGroups,
        world: HostGroup,
        snapshot: Snapshot,
        assets: Mapping[str, bytes],
    ) -> None:
        self._checkpoint_dir = checkpoint_dir
        self._disks = disks
        self._world = world
        self._snapshot = snapshot
        self._assets = assets
        self._folder = checkpoint_dir.partial(snapshot.step)
        # What this rank has written or linked so far.
        self._files: dict[str, FileRecord] = {}
        self._ranges: WrittenRanges = {}
        # The index of the checkpoint whose frozen files were linked.
        self._linked: Index | None = None
        self._originals: dict[str, list[Original]] = {}

    def write(self, previous: StoredFrozen | None, on_streamed: Callable[[], None]) -> StoredFrozen:
        """Write and commit the checkpoint. Frozen weights that have not changed are linked from `previous`.

        `on_streamed` is called as soon as the live masters, moments and EMA weights may change again.
        """
        self._find_originals(previous)
        try:
            with self._phase():
                self._folder.mkdir(parents=True, exist_ok=True)
                frozen_digest = digest_of(self._snapshot.frozen)
                buffers_digest = digest_of(self._snapshot.buffers)
            reports = self._world.all_gather((buffers_digest, self._is_stored(previous, frozen_digest)))
            buffers_digests, frozen_unchanged = zip(*reports, strict=True)
            reusable = previous if all(frozen_unchanged) else None
            self._snapshot.run_state.frozen_digest = digest_over_ranks(frozen_digest, self._world)
            with self._phase():
                self._stream(with_frozen=reusable is None)
                on_streamed()
                # The index places the buffers on rank 0. Another rank stores its own only if they differ.
                if self._world.is_main or buffers_digest != buffers_digests[0]:
                    self._write_section("buffers", self._snapshot.buffers, in_index=self._world.is_main)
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
        """A block without collectives. An error in it on any rank becomes a TrainingError on all."""
        with self._world.sharing_errors():
            try:
                yield
            except Exception as error:
                path = self._checkpoint_dir.checkpoint(self._snapshot.step)
                raise TrainingError(
                    f"Saving {path} failed on rank {self._world.rank}: {error}. "
                    "Earlier checkpoints are whole. Correct the cause, and run the same command to resume."
                ) from error

    def _find_originals(self, previous: StoredFrozen | None) -> None:
        """Find the unrounded values of 16-bit frozen weights and buffers. Those that have some are stored in fp32."""
        tensors = self._snapshot.tensors
        # Ranks do not serve each other files during a save.
        earlier = without_peer_files(previous.checkpoint) if previous else None
        for key, info in tensors.items():
            candidates = []
            if earlier and key in earlier.tensors:
                candidates.append(Original.in_source(earlier, key))
            if key in self._snapshot.originals:
                candidates.append(self._snapshot.originals[key])
            wider = [original for original in candidates if loses_bits(original.dtype, info.dtype)]
            if wider:
                self._originals[key] = wider
                tensors[key] = replace(info, dtype=torch.float32)

    def _is_stored(self, previous: StoredFrozen | None, digest: str) -> bool:
        """Whether `previous` holds this rank's frozen weights.

        The dtype may differ: weights that were stored in a wider one stay in it.
        """
        if previous is None or previous.digest != digest:
            return False
        return _frozen(previous.checkpoint.tensors).keys() == _frozen(self._snapshot.tensors).keys()

    def _stream(self, *, with_frozen: bool) -> None:
        for section, pieces in self._snapshot.sections.items():
            self._write_section(section, pieces)
        if with_frozen:
            self._write_section("frozen", self._snapshot.frozen)

    def _write_section(self, section: str, pieces: list[Piece], *, in_index: bool = True) -> None:
        """Write this rank's shard of a section, without flushing it."""
        self._ranges[section] = []
        if not pieces:
            return
        tensors: dict[str, Saved] = {}
        for piece in pieces:
            if in_index and piece.length:
                self._ranges[section].append((piece.key, piece.offset, piece.length))
            tensors |= piece.tensors
            live = piece.tensors.get(piece.key)
            if piece.key in self._originals and isinstance(live, torch.Tensor):
                tensors[piece.key] = Unrounded(live, piece.offset, self._originals[piece.key])
        name = shard_name(section, self._world.rank)
        self._files[name] = write_shard(self._folder / name, tensors)

    def _reuse_frozen(self, previous: Checkpoint) -> None:
        """Hard-link the frozen shards of `previous`, or write them again if that fails on any rank.

        Hard links store the bytes once and leave each checkpoint complete.
        """
        names = [name for name in previous.index.files if name.startswith("frozen-")]
        own_names = [name for name in self._disks.my_share(names) if previous.has_local_file(name)]
        outcomes = self._world.all_gather((self._link(previous, own_names), own_names))
        failures = []
        unlinked = set(names)
        for failure, names_of_rank in outcomes:
            if failure:
                failures.append(failure)
            unlinked -= set(names_of_rank)
        failures += [f"{name} is on no disk of this job" for name in unlinked]
        if not failures:
            self._files |= {name: previous.index.files[name] for name in own_names}
            self._linked = previous.index
            return
        logger.warning(
            "Writing the frozen weights again, since those of %s cannot be reused: %s", previous.path, failures[0]
        )
        with self._phase():
            for name in own_names:
                (self._folder / name).unlink(missing_ok=True)
        with self._phase():
            self._write_section("frozen", self._snapshot.frozen)

    def _link(self, previous: Checkpoint, names: list[str]) -> str | None:
        """Link and verify those files, since damage must not travel along a link. Return why it failed, if it did."""
        try:
            for name in names:
                link = self._folder / name
                link.hardlink_to(join(previous.path, name))
                ShardReader(LocalFile(link), previous.index.files[name]).verify()
        except (OSError, UserError) as error:
            return str(error)
        return None

    def _commit(self) -> bytes:
        """Flush the shards, write the index and rename the folder. Return the index's bytes.

        Every disk gets the whole index, and none commits before all are ready.
        """
        with self._phase():
            for name, record in self._files.items():
                flush(self._folder / name)
                check_size(LocalFile(self._folder / name), record)
        written_by_rank = self._world.gather((self._files, self._ranges))
        index = b""
        with self._phase():
            if self._world.is_main:
                asset_files = self._write_assets()
                index = encode_index(self._build_index(written_by_rank, asset_files))
        index = self._world.broadcast(index)
        with self._phase():
            if self._disks.is_leader:
                self._write_file(INDEX_NAME, index)
        with self._phase():
            if self._disks.is_leader:
                self._checkpoint_dir.commit(self._snapshot.step)
        return index

    def _write_assets(self) -> dict[str, FileRecord]:
        folders: set[Path] = set()
        for name, content in self._assets.items():
            self._write_file(name, content)
            folders.update(self._folder / parent for parent in Path(name).parents)
        for folder in folders:
            flush(folder)
        return {name: FileRecord.of(content) for name, content in self._assets.items()}

    def _write_file(self, name: str, content: bytes) -> None:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        flush(path)

    def _build_index(
        self, written_by_rank: list[tuple[dict[str, FileRecord], WrittenRanges]], asset_files: dict[str, FileRecord]
    ) -> Index:
        snapshot = self._snapshot
        files: dict[str, FileRecord] = {}
        ranges_by_rank = []
        for shard_files, ranges in written_by_rank:
            files |= shard_files
            ranges_by_rank.append(ranges)
        files |= asset_files
        sections = join_ranges(ranges_by_rank, snapshot.tensors, snapshot.averaged)
        if self._linked:
            sections["frozen"] = self._linked.sections["frozen"]
            snapshot.tensors |= _frozen(self._linked.tensors)
        return Index(
            step=snapshot.step,
            world_size=self._world.size,
            stage=snapshot.stage,
            tensors=snapshot.tensors,
            sections=sections,
            files=dict(sorted(files.items())),
            run_state=snapshot.run_state,
        )

    def _open_committed(self, index: bytes) -> Checkpoint:
        """Read the index back from the disk, to prove that it opens before any older checkpoint is pruned."""
        folder = self._checkpoint_dir.checkpoint(self._snapshot.step)
        with self._phase():
            if self._disks.is_leader:
                Checkpoint.open(folder)
        return Checkpoint.of(folder, decode_index(index, folder / INDEX_NAME), {})
