"""A run's checkpoints, over all its disks and its mirror."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from dstrainer.checkpoint.directory import FOLDER_NAME, CheckpointDir, step_of
from dstrainer.checkpoint.formats.native.index import INDEX_NAME, Index, decode_index, index_bytes
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.locate import open_source
from dstrainer.checkpoint.location import Location
from dstrainer.checkpoint.ranged_file import LocalFile, StoredFile
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.storage.copies import StoredCopy, find_holders, list_copies
from dstrainer.checkpoint.storage.disk_groups import DiskGroups
from dstrainer.checkpoint.storage.mirror import Mirror
from dstrainer.checkpoint.storage.peer_files import PeerFile, PeerFileServer
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import DamagedCheckpointError, TrainingError, UserError
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

_TRY_AGAIN = "Try again, or leave --checkpoint.mirror out."


@dataclass(kw_only=True)
class _MultiDiskCheckpoint(Checkpoint):
    """A checkpoint of a job with several disks, whose ranks serve each other its files."""

    server: PeerFileServer


def readable(source: Source) -> AbstractContextManager[None]:
    """A block in which a source can be read even if its files are on several disks. All ranks must enter it."""
    if isinstance(source, _MultiDiskCheckpoint):
        return source.server.serving()
    return nullcontext()


def without_peer_files(source: Source) -> Source:
    """As much of a source as this rank can read alone."""
    if not isinstance(source, _MultiDiskCheckpoint):
        return source
    elsewhere = {name: file for name, file in source.elsewhere.items() if not isinstance(file, PeerFile)}
    return Checkpoint.of(source.path, source.index, elsewhere)


@dataclass
class CheckpointStore:
    """Finds and opens a run's checkpoints. All ranks make the same calls, and get the same answers."""

    checkpoint_dir: CheckpointDir
    disks: DiskGroups
    world: HostGroup
    mirror: Mirror | None
    # The mirror's steps when the run started, and why it could not be listed, if so.
    mirrored_steps: list[int]
    mirror_fault: str

    @classmethod
    def connect(
        cls, checkpoint_dir: CheckpointDir, disks: DiskGroups, world: HostGroup, mirror: Mirror | None
    ) -> "CheckpointStore":
        """Make the store on all ranks together. Rank 0 lists the mirror, once."""
        listing = _list_mirror(mirror) if world.is_main else ([], "")
        mirrored_steps, mirror_fault = world.broadcast(listing)
        return cls(checkpoint_dir, disks, world, mirror, mirrored_steps, mirror_fault)

    def check_one_run(self) -> None:
        """Refuse the mirror of another run, which must neither be resumed from nor be written over."""
        if not (self.mirror and self.mirrored_steps):
            return
        own_id = self._run_id_on_disk() if self.disks.is_leader else None
        ids_on_disks = set(self.world.all_gather(own_id)) - {None}
        with self.world.sharing_errors(), self._using_mirror():
            if self.world.is_main and ids_on_disks and self.mirror.run_id() not in (None, *ids_on_disks):
                raise UserError(
                    f"The mirror {self.mirror} holds another run than {self.checkpoint_dir.path} does. Give each run "
                    "its own --checkpoint.mirror, or go on with the mirror's run in a new --output_dir."
                )

    def steps(self) -> list[int]:
        """The steps that any disk or the mirror has, newest first."""
        on_disks = self.world.all_gather(self._own_steps())
        return sorted(set(self.mirrored_steps).union(*on_disks), reverse=True)

    def scan(self, steps: list[int]) -> list[StoredCopy]:
        """List the copies of these steps, the newest and nearest first.

        None is opened, so a fault in an old checkpoint cannot keep a run from resuming a newer one.
        """
        digests = self._index_digests(steps) if self.disks.is_leader else {}
        mirrored = set(self.mirrored_steps).intersection(steps)
        return list_copies(self.world.all_gather(digests), mirrored)

    def open(self, copy: StoredCopy, *, needs_frozen: bool = True) -> Checkpoint:
        """Open one copy. Raises DamagedCheckpointError if its index is damaged, or a file is missing or cut."""
        if copy.is_mirrored:
            return self._open_in_mirror(copy.step)
        return self._open_on_disks(copy, needs_frozen=needs_frozen)

    def open_step(self, step: int) -> Checkpoint:
        """Open the nearest whole copy of a step."""
        damage = []
        for copy in self.scan([step]):
            try:
                return self.open(copy)
            except DamagedCheckpointError as error:
                damage.append(str(error))
        raise DamagedCheckpointError(" ".join(damage))

    def open_named(self, path: Location) -> Source:
        """Open what `open_source` does, or another run's checkpoint that is spread over this job's disks."""
        if self.disks.count > 1 and isinstance(path, Path):
            checkpoint = self._open_other_run(path)
            if checkpoint:
                return checkpoint
        with self.world.sharing_errors():
            source = open_source(path)
        return source

    def set_aside_after(self, kept: Source, damaged_steps: list[int]) -> None:
        """Make `kept` the newest checkpoint on every disk and in the mirror. Nothing is deleted."""
        later_steps = [step for step in self._own_steps() if step > kept.step]
        if self.mirror_fault and later_steps:
            # The mirror's later steps would come back at the next start, and it may have a damaged one whole.
            raise TrainingError(f"The run cannot go back to step {kept.step} now. {self.mirror_fault} {_TRY_AGAIN}")
        for step in later_steps:
            reason = "damaged" if step in damaged_steps else "superseded"
            moved = self.checkpoint_dir.set_aside(step, reason)
            path = self.checkpoint_dir.checkpoint(step)
            logger.warning("%s is no longer part of the run; it is kept as %s.", path, moved.name)
        if self.mirror and self.world.is_main:
            for step in self.mirrored_steps:
                if step > kept.step:
                    with self._using_mirror():
                        self.mirror.withdraw(step)

    def _own_steps(self) -> list[int]:
        """The steps on the disk that this rank leads, if it leads one."""
        return self.checkpoint_dir.steps() if self.disks.is_leader else []

    def _run_id_on_disk(self) -> str | None:
        for step in self.checkpoint_dir.steps():
            with suppress(UserError):
                checkpoint = Checkpoint.open(self.checkpoint_dir.checkpoint(step))
                return checkpoint.run_state.run_id or "none"
        return None

    def _index_digests(self, steps: list[int]) -> dict[int, str]:
        """The digest of the index of each step that this disk has. Faults are left for `open` to report."""
        digests = {}
        for step in steps:
            folder = self.checkpoint_dir.checkpoint(step)
            with suppress(OSError):
                if not folder.exists():
                    continue
            digests[step] = ""
            # The digest only tells the copies of different disks apart.
            if self.disks.count > 1:
                with suppress(UserError):
                    digests[step] = xxhash.xxh3_64_hexdigest(index_bytes(LocalFile(folder / INDEX_NAME)))
        return digests

    def _open_other_run(self, path: Path) -> Checkpoint | None:
        """Open the checkpoint at `path`, or the newest in it. None if no disk has an index there."""
        named_step = step_of(path.name)
        folders = [path, path / FOLDER_NAME] if named_step is None else [path.parent]
        for folder in folders:
            other = CheckpointStore(
                CheckpointDir(folder), self.disks, self.world, mirror=None, mirrored_steps=[], mirror_fault=""
            )
            for step in other.steps():
                if named_step not in (None, step):
                    continue
                has_index = (other.checkpoint_dir.checkpoint(step) / INDEX_NAME).is_file()
                if any(self.world.all_gather(has_index)):
                    return other.open_step(step)
        return None

    def _open_in_mirror(self, step: int) -> Checkpoint:
        assert self.mirror is not None
        index = self._read_index_on(0, self.mirror.file(step, INDEX_NAME))
        sizes = self._sizes_in_mirror(step)
        location = self.mirror.checkpoint(step)
        missing = [name for name, record in index.files.items() if sizes.get(name) != record.size]
        if missing:
            raise DamagedCheckpointError(f"{location} lacks {abridged(missing)}.")
        files = {name: self.mirror.file(step, name) for name in index.files}
        return Checkpoint.of(location, index, files)

    def _open_on_disks(self, copy: StoredCopy, *, needs_frozen: bool) -> Checkpoint:
        """Open a copy whose files come from this rank's disk, else from a peer's, else from the mirror."""
        folder = self.checkpoint_dir.checkpoint(copy.step)
        own_sizes = _file_sizes(folder) if self.world.rank in copy.leaders else {}
        sizes_by_rank = self.world.all_gather(own_sizes)
        sizes_by_leader = {leader: sizes_by_rank[leader] for leader in copy.leaders}
        index = self._read_index_on(copy.leaders[0], LocalFile(folder / INDEX_NAME))
        holders = find_holders(index.files, sizes_by_leader, self.disks.leader)

        server = PeerFileServer(folder, sorted(index.files))
        elsewhere: dict[str, StoredFile] = {}
        for name, holder in holders.items():
            if holder != self.disks.leader:
                elsewhere[name] = PeerFile(folder / name, server, holder, name, index.files[name].size)

        needed = [name for name in index.files if needs_frozen or not name.startswith("frozen-")]
        missing = [name for name in needed if name not in holders]
        if missing:
            names_on_disks: set[str] = set().union(*sizes_by_leader.values())
            elsewhere |= self._take_from_mirror(copy.step, index, missing, names_on_disks)

        if self.disks.count > 1:
            return _MultiDiskCheckpoint.of(folder, index, elsewhere, server=server)
        return Checkpoint.of(folder, index, elsewhere)

    def _take_from_mirror(
        self, step: int, index: Index, names: list[str], names_on_disks: set[str]
    ) -> dict[str, StoredFile]:
        """The mirror's files in place of those that no disk has at the right size.

        The mirror need not have the step's index yet, since every byte is checked against the index from the disks.
        """
        folder = self.checkpoint_dir.checkpoint(step)
        fault = self.mirror_fault
        sizes = {} if fault else self._sizes_in_mirror(step)
        was_mirrored = index.run_state.run_id is not None
        if not fault and self.mirror and was_mirrored and not sizes and not self.mirrored_steps:
            fault = f"The mirror {self.mirror} is empty, or is not mounted."
        if fault:
            # Falling back would roll the run back for what may be a passing fault.
            raise TrainingError(f"{folder} lacks {abridged(names)}. {fault} {_TRY_AGAIN}")
        missing = [name for name in names if sizes.get(name) != index.files[name].size]
        if missing:
            listed = abridged([f"{name} (of the wrong size)" if name in names_on_disks else name for name in missing])
            places = "on no disk of this job"
            if self.mirror:
                places += f" and not in {self.mirror}"
            raise DamagedCheckpointError(
                f"{folder} lacks {len(missing)} file(s), which are {places}: {listed}. Bring back the host that has "
                "them, restore them from a copy, or use another checkpoint."
            )
        assert self.mirror is not None
        return {name: self.mirror.file(step, name) for name in names}

    def _read_index_on(self, rank: int, file: StoredFile) -> Index:
        """Read an index on one rank, and decode it on all."""
        with self.world.sharing_errors():
            content = index_bytes(file) if self.world.rank == rank else b""
        return decode_index(self.world.broadcast(content, rank), file.path)

    def _sizes_in_mirror(self, step: int) -> dict[str, int]:
        with self.world.sharing_errors(), self._using_mirror():
            sizes = self.mirror.sizes(step) if self.mirror and self.world.is_main else {}
        return self.world.broadcast(sizes)

    @contextmanager
    def _using_mirror(self) -> Iterator[None]:
        """Report the mirror's faults as a TrainingError. After a UserError a script would not restart the run."""
        try:
            yield
        except OSError as error:
            raise TrainingError(f"The mirror {self.mirror} has failed: {error.strerror}. {_TRY_AGAIN}") from None


def _list_mirror(mirror: Mirror | None) -> tuple[list[int], str]:
    """The mirror's steps and "", or no steps and a sentence that says why it cannot be read."""
    if mirror is None:
        return [], ""
    try:
        return mirror.steps(), ""
    except OSError as error:
        fault = f"The mirror {mirror} cannot be read: {str(error.strerror or error).rstrip('.')}."
        logger.warning("%s Its checkpoints, if it has any, are not considered.", fault)
        return [], fault


def _file_sizes(folder: Path) -> dict[str, int]:
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}
