"""dstrainer's own checkpoints as a source."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dstrainer.checkpoint.formats.native.index import (
    FORMAT,
    INDEX_NAME,
    Index,
    encode_index,
    overlaps,
    read_index,
    shard_name,
)
from dstrainer.checkpoint.formats.native.shard_file import FileRecord, ShardReader, check_size
from dstrainer.checkpoint.location import Location, join
from dstrainer.checkpoint.ranged_file import LocalFile, StoredFile, damaged
from dstrainer.checkpoint.source import Source
from dstrainer.errors import DamagedCheckpointError
from dstrainer.optim.moments import Moments, is_elementwise, stored_range
from dstrainer.utils.text import abridged

ASSETS = "assets"
# An asset that is not exported: the names in the files that the network was loaded from, one on each line.
FILE_NAMES = "dstrainer_file_names.txt"
_SECTION_OF = {"trained": "master", "frozen": "frozen", "buffer": "buffers"}


@dataclass(kw_only=True)
class Checkpoint(Source):
    """A checkpoint in dstrainer's format. Shards are opened on first use, and every byte that is read is checked."""

    index: Index
    # The files that are not in a local `path`, but on a peer's disk or in a mirror.
    elsewhere: dict[str, StoredFile]
    _readers: dict[str, ShardReader] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Open a local checkpoint. Only its index is read."""
        return cls.of(folder, read_index(LocalFile(folder / INDEX_NAME)), {})

    @classmethod
    def of(cls, folder: Location, index: Index, elsewhere: dict[str, StoredFile], **extra: Any) -> "Checkpoint":
        """Make one from an index that has been read. `extra` gives a subclass's fields."""
        return cls(
            elsewhere=elsewhere,
            path=folder,
            format=FORMAT,
            tensors=index.tensors,
            step=index.step,
            world_size=index.world_size,
            stage=index.stage,
            has_ema="ema" in index.sections,
            run_state=index.run_state,
            index=index,
            **extra,
        )

    def check_complete(self) -> None:
        """Check that every file is there, at its size. Their bytes are checked as they are read."""
        damage = {}
        for name, record in self.index.files.items():
            try:
                check_size(self._file(name), record)
            except DamagedCheckpointError as error:
                damage[name] = error
        if len(damage) > 1:
            raise DamagedCheckpointError(
                f"{self.path} lacks {len(damage)} files, or has them cut: {abridged(list(damage))}. If each host had "
                "its own disk, give the mirror, or copy this step's folder from every host into one."
            )
        if damage:
            raise damage.popitem()[1]

    def has_ema_of(self, key: str) -> bool:
        return key in self.index.sections.get("ema", {})

    def read(self, key: str, start: int, stop: int, *, ema: bool = False) -> torch.Tensor:
        info = self.tensors[key]
        section = "ema" if ema and self.has_ema_of(key) else _SECTION_OF[info.role]
        runs = self.index.sections[section].get(key, [])
        pieces = []
        for rank, offset, first, end in overlaps(runs, start, stop):
            shard = self._shard(shard_name(section, rank))
            pieces.append(shard.read(key, first - offset, end - offset))
        if not pieces:
            return torch.empty(0, dtype=info.dtype)
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def read_moments(self, key: str, start: int, stop: int) -> list[Moments]:
        encoding = self.tensors[key].encoding
        assert encoding is not None
        pieces = []
        for rank, offset, first, end in overlaps(self.index.sections["optimizer"].get(key, []), start, stop):
            shard = self._shard(shard_name("optimizer", rank))
            tensors = {}
            for name in shard.state_names(key):
                if not is_elementwise(encoding):
                    # Its factored state cannot be read in parts.
                    tensors[name] = shard.read(f"{key}:{name}")
                else:
                    tensors[name] = shard.read(f"{key}:{name}", *stored_range(name, offset, first, end))
            pieces.append(Moments(encoding, first, end - first, tensors))
        return pieces

    def read_buffer(self, key: str, rank: int) -> torch.Tensor:
        """Read that rank's copy of a buffer. It is rank 0's unless the two differed."""
        name = shard_name("buffers", rank)
        if name in self.index.files:
            return self._shard(name).read(key)
        return self.read(key, 0, self.tensors[key].numel)

    def assets(self, network: str) -> dict[str, bytes]:
        prefix = f"{ASSETS}/{network}/"
        names = [name for name in self.index.files if name.startswith(prefix) and name != prefix + FILE_NAMES]
        return {name.removeprefix(prefix): self._asset(name) for name in names}

    def file_names(self, network: str) -> list[str] | None:
        name = f"{ASSETS}/{network}/{FILE_NAMES}"
        return self._asset(name).decode().splitlines() if name in self.index.files else None

    def files(self) -> list[Path]:
        if not isinstance(self.path, Path):
            return []
        return [self.path / name for name in (INDEX_NAME, *self.index.files)]

    def file_count(self) -> int:
        return len(self.index.files) + 1

    def has_local_file(self, name: str) -> bool:
        """Whether that file is on this rank's disk."""
        return isinstance(self.path, Path) and (self.path / name).is_file()

    def stored_bytes(self) -> int:
        return sum(record.size for record in self.index.files.values()) + len(encode_index(self.index))

    def verify(self) -> None:
        for name in self.index.files:
            if name.startswith(f"{ASSETS}/"):
                self._asset(name)
            else:
                self._shard(name).verify()

    def _file(self, name: str) -> StoredFile:
        if name in self.elsewhere:
            return self.elsewhere[name]
        return LocalFile(Path(self.path, name))

    def _shard(self, name: str) -> ShardReader:
        if name not in self.index.files:
            raise damaged(join(self.path, INDEX_NAME), f"it does not list {name}")
        if name not in self._readers:
            self._readers[name] = ShardReader(self._file(name), self.index.files[name])
        return self._readers[name]

    def _asset(self, name: str) -> bytes:
        file = self._file(name)
        record = self.index.files[name]
        check_size(file, record)
        content = file.read(record.size)
        if FileRecord.of(content) != record:
            raise damaged(join(self.path, name), "its content does not match its checksum")
        return content
