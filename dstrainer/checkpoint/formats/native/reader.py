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
from dstrainer.optim.moments import Moments, stored_range
from dstrainer.utils.text import abridged

ASSETS = "assets"
_SECTION_OF = {"trained": "master", "frozen": "frozen", "buffer": "buffers"}


@dataclass(kw_only=True)
class Checkpoint(Source):
    index: Index
    # The files that are not in a local `path`, but on a peer's disk or in a mirror.
    elsewhere: dict[str, StoredFile]
    _readers: dict[str, ShardReader] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        return cls.of(folder, read_index(LocalFile(folder / INDEX_NAME)), {})

    @classmethod
    def of(cls, folder: Location, index: Index, elsewhere: dict[str, StoredFile], **extra: Any) -> "Checkpoint":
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
        """Every file is there, at its size. Their bytes are checked as they are read."""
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
        pieces = [
            self._shard(shard_name(section, rank)).read(key, first - offset, end - offset)
            for rank, offset, first, end in overlaps(self.index.sections[section].get(key, []), start, stop)
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces or [torch.empty(0, dtype=info.dtype)])

    def read_moments(self, key: str, start: int, stop: int) -> list[Moments]:
        encoding = self.tensors[key].encoding
        assert encoding is not None
        pieces = []
        for rank, offset, first, end in overlaps(self.index.sections["optimizer"].get(key, []), start, stop):
            shard = self._shard(shard_name("optimizer", rank))
            tensors = {
                name: shard.read(
                    f"{key}:{name}", *(() if encoding == "came" else stored_range(name, offset, first, end))
                )
                for name in shard.state_names(key)
            }
            pieces.append(Moments(encoding, first, end - first, tensors))
        return pieces

    def read_buffer(self, key: str, rank: int) -> torch.Tensor:
        """That rank's own copy, which is stored only if it differed from rank 0's."""
        name = shard_name("buffers", rank)
        return self._shard(name).read(key) if name in self.index.files else self.read(key, 0, self.tensors[key].numel)

    def assets(self, network: str) -> dict[str, bytes]:
        prefix = f"{ASSETS}/{network}/"
        return {name.removeprefix(prefix): self._asset(name) for name in self.index.files if name.startswith(prefix)}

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
        check_size(file := self._file(name), self.index.files[name])
        content = file.read(self.index.files[name].size)
        if FileRecord.of(content) != self.index.files[name]:
            raise damaged(join(self.path, name), "its content does not match its checksum")
        return content
