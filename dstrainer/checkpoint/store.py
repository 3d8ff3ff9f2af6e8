"""A run's checkpoints, over all its disks and its mirror. All ranks make the same calls, and get the same answers."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from dstrainer.checkpoint.directory import FOLDER_NAME, CheckpointDir, step_of
from dstrainer.checkpoint.formats.native.index import INDEX_NAME, Index, decode_index, index_bytes
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.locate import open_source
from dstrainer.checkpoint.ranged_file import LocalFile, StoredFile
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.storage.disk_groups import DiskGroups
from dstrainer.checkpoint.storage.mirror import Mirror, is_url
from dstrainer.checkpoint.storage.peer_files import PeerFile, PeerFileServer
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import DamagedCheckpointError, TrainingError, UserError
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

_TRY_AGAIN = "Try again, or leave --checkpoint.mirror out."


@dataclass(kw_only=True)
class _SpreadCheckpoint(Checkpoint):
    lending: PeerFileServer


def readable(source: Source) -> AbstractContextManager[None]:
    """Enter it on all ranks to read a source that may lie on several disks."""
    return source.lending.serving() if isinstance(source, _SpreadCheckpoint) else nullcontext()


def without_peer_files(source: Source) -> Source:
    """As much of it as this rank can read alone."""
    if not isinstance(source, _SpreadCheckpoint):
        return source
    elsewhere = {name: file for name, file in source.elsewhere.items() if not isinstance(file, PeerFile)}
    return Checkpoint.of(source.path, source.index, elsewhere)


@dataclass
class _Inventory:
    """What one disk has of one step."""

    index_digest: str
    sizes: dict[str, int]


class CheckpointStore:
    def __init__(
        self, checkpoint_dir: CheckpointDir, disks: DiskGroups, world: HostGroup, mirror: Mirror | None = None
    ) -> None:
        self.checkpoint_dir, self.disks, self.mirror, self._world = checkpoint_dir, disks, mirror, world
        # As they were when the run started.
        self.mirrored_steps, self._mirror_fault = world.broadcast(self._look_at_mirror() if world.is_main else ([], ""))

    def check_one_run(self) -> None:
        """A mirror of another run must neither be resumed from nor be written over."""
        if not (self.mirror and self.mirrored_steps):
            return
        on_disks = set(self._world.all_gather(self._run_id_on_disk() if self.disks.is_leader else None)) - {None}
        with self._world.sharing_errors(), self._reading_mirror():
            if self._world.is_main and on_disks and self.mirror.run_id() not in (None, *on_disks):
                raise UserError(
                    f"The mirror {self.mirror} holds another run than {self.checkpoint_dir.path} does. Give each run "
                    "its own --checkpoint.mirror, or go on with the mirror's run in a new --output_dir."
                )

    def steps(self) -> list[int]:
        """Newest first."""
        on_disks = self._world.all_gather(self.checkpoint_dir.steps() if self.disks.is_leader else [])
        return sorted(set(self.mirrored_steps).union(*on_disks), reverse=True)

    def versions(self, step: int, *, needs_frozen: bool = True) -> Iterator[Checkpoint | DamagedCheckpointError]:
        """Each way to read that step, the nearest first, or why that way is closed."""
        mine = self._take_inventory(step) if self.disks.is_leader else None
        inventories = {rank: each for rank, each in enumerate(self._world.all_gather(mine)) if each}
        # A host that comes back may bring a step that the others have since saved anew.
        ways = []
        for digest in dict.fromkeys(each.index_digest for each in inventories.values()):
            alike = {rank: each for rank, each in inventories.items() if each.index_digest == digest}
            ways.append(partial(self._from_disks, step, alike, needs_frozen=needs_frozen))
        for way in ways + [partial(self._from_mirror, step)] * (step in self.mirrored_steps):
            try:
                yield way()
            except DamagedCheckpointError as error:
                yield error

    def open_named(self, path: Path) -> Source:
        """As `open_source`, and also another run's checkpoint that lies on the same disks as this run's."""
        if self.disks.count > 1 and not is_url(path):
            named = step_of(path.name)
            for folder in [path, path / FOLDER_NAME] if named is None else [path.parent]:
                other = CheckpointStore(CheckpointDir(folder), self.disks, self._world)
                for step in (step for step in other.steps() if named in (None, step)):
                    if any(self._world.all_gather((other.checkpoint_dir.checkpoint(step) / INDEX_NAME).is_file())):
                        return first_whole(other.versions(step))
        with self._world.sharing_errors():
            source = open_source(path)
        return source

    def set_aside_after(self, kept: Source, damaged_steps: list[int]) -> None:
        """Make `kept` the newest checkpoint in every place."""
        if self._mirror_fault and self.disks.is_leader and max(self.checkpoint_dir.steps(), default=0) > kept.step:
            # Its later steps would come back at the next start, and it may have a damaged one whole.
            raise TrainingError(f"The run cannot go back to step {kept.step} now. {self._mirror_fault} {_TRY_AGAIN}")
        for step in self.checkpoint_dir.steps() if self.disks.is_leader else []:
            if step > kept.step:
                moved = self.checkpoint_dir.set_aside(step, "damaged" if step in damaged_steps else "superseded")
                path = self.checkpoint_dir.checkpoint(step)
                logger.warning("%s is no longer part of the run; it is kept as %s.", path, moved.name)
        for step in self.mirrored_steps if self._world.is_main else []:
            if self.mirror and step > kept.step:
                with self._reading_mirror():
                    self.mirror.withdraw(step)

    @contextmanager
    def _reading_mirror(self) -> Iterator[None]:
        """Not a UserError, so that a script restarts the run."""
        try:
            yield
        except OSError as error:
            raise TrainingError(f"The mirror {self.mirror} has failed: {error.strerror}. {_TRY_AGAIN}") from None

    def _run_id_on_disk(self) -> str | None:
        for step in self.checkpoint_dir.steps():
            with suppress(UserError):
                return str(Checkpoint.open(self.checkpoint_dir.checkpoint(step)).run_state.get("run_id", "none"))
        return None

    def _look_at_mirror(self) -> tuple[list[int], str]:
        try:
            return self.mirror.steps() if self.mirror else [], ""
        except OSError as error:
            fault = f"The mirror {self.mirror} cannot be read: {str(error.strerror or error).rstrip('.')}."
            logger.warning("%s Its checkpoints, if it has any, are not considered.", fault)
            return [], fault

    def _take_inventory(self, step: int) -> _Inventory | None:
        folder, digest = self.checkpoint_dir.checkpoint(step), ""
        if not folder.exists():
            return None
        with suppress(UserError):
            digest = xxhash.xxh3_64_hexdigest(index_bytes(LocalFile(folder / INDEX_NAME)))
        files = [path for path in folder.rglob("*") if path.is_file()]
        return _Inventory(digest, {str(path.relative_to(folder)): path.stat().st_size for path in files})

    def _read_index_on(self, rank: int, file: StoredFile) -> Index:
        with self._world.sharing_errors():
            content = index_bytes(file) if self._world.rank == rank else b""
        return decode_index(self._world.broadcast(content, rank), file.path)

    def _from_mirror(self, step: int) -> Checkpoint:
        assert self.mirror is not None
        index, sizes = self._read_index_on(0, self.mirror.file(step, INDEX_NAME)), self._sizes_in_mirror(step)
        path = self.mirror.checkpoint_dir.checkpoint(step)
        if lacking := [name for name, record in index.files.items() if sizes.get(name) != record.size]:
            raise DamagedCheckpointError(f"{path} lacks {abridged(lacking)}.")
        return Checkpoint.of(path, index, {name: self.mirror.file(step, name) for name in index.files})

    def _from_disks(self, step: int, inventories: dict[int, _Inventory], *, needs_frozen: bool) -> Checkpoint:
        folder = self.checkpoint_dir.checkpoint(step)
        index = self._read_index_on(min(inventories), LocalFile(folder / INDEX_NAME))
        holders: dict[str, int] = {}
        # This rank's own disk comes last, and so counts first.
        for rank in sorted(inventories, key=lambda rank: rank == self.disks.leader):
            sizes = inventories[rank].sizes
            holders |= {name: rank for name in sizes.keys() & index.files if sizes[name] == index.files[name].size}
        lending = PeerFileServer(folder, sorted(index.files))
        elsewhere: dict[str, StoredFile] = {
            name: PeerFile(folder / name, lending, holder, name, index.files[name].size)
            for name, holder in holders.items()
            if holder != self.disks.leader
        }
        needed = [name for name in index.files if needs_frozen or not name.startswith("frozen-")]
        if lacking := [name for name in needed if name not in holders]:
            elsewhere |= self._stand_ins(step, index, lacking, inventories)
        options: dict[str, Any] = {"lending": lending} if self.disks.count > 1 else {}
        return (_SpreadCheckpoint if options else Checkpoint).of(folder, index, elsewhere, **options)

    def _stand_ins(
        self, step: int, index: Index, names: list[str], inventories: dict[int, _Inventory]
    ) -> dict[str, StoredFile]:
        """Files from the mirror. It need not have the step's index yet, since every byte is checked against ours."""
        folder = self.checkpoint_dir.checkpoint(step)
        sizes = {} if self._mirror_fault else self._sizes_in_mirror(step)
        is_gone = self.mirror and "run_id" in index.run_state and not (sizes or self.mirrored_steps)
        if fault := self._mirror_fault or (is_gone and f"The mirror {self.mirror} is empty, or is not mounted."):
            # Falling back would roll the run back for what may be a passing fault.
            raise TrainingError(f"{folder} lacks {abridged(names)}. {fault} {_TRY_AGAIN}")
        if lacking := [name for name in names if sizes.get(name) != index.files[name].size]:
            cut = {name for each in inventories.values() for name in each.sizes}
            listed = abridged([f"{name} (of the wrong size)" if name in cut else name for name in lacking])
            places = "on no disk of this job" + (f" and not in {self.mirror}" if self.mirror else "")
            raise DamagedCheckpointError(
                f"{folder} lacks {len(lacking)} file(s), which are {places}: {listed}. Bring back the host that has "
                "them, restore them from a copy, or use another checkpoint."
            )
        assert self.mirror is not None
        return {name: self.mirror.file(step, name) for name in names}

    def _sizes_in_mirror(self, step: int) -> dict[str, int]:
        with self._world.sharing_errors(), self._reading_mirror():
            sizes = self.mirror.sizes(step) if self.mirror and self._world.is_main else {}
        return self._world.broadcast(sizes)


def first_whole(versions: Iterator[Checkpoint | DamagedCheckpointError]) -> Checkpoint:
    damage = []
    for version in versions:
        if isinstance(version, Checkpoint):
            return version
        damage.append(str(version))
    raise DamagedCheckpointError(" ".join(damage))
