"""Which ranks share a disk."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.utils.atomic_files import claim


@dataclass(frozen=True)
class DiskGroups:
    """The ranks grouped by disk. A disk's leader is its lowest rank, and commits and prunes the checkpoints on it."""

    # For each rank, the leader of its disk.
    leaders: list[int]
    rank: int

    @classmethod
    def find(cls, folder: Path, world: HostGroup) -> "DiskGroups":
        """Group the ranks by the disk on which they see `folder`. A collective.

        Each tries to create a marker file with its rank in it. Those that then read the same content share a disk.
        """
        marker = folder / f".disk-{world.broadcast(secrets.token_hex(8))}"
        try:
            with world.sharing_errors():
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    claim(marker, str(world.rank))
                except OSError as error:
                    raise UserError(f"Rank {world.rank} cannot write to {folder}: {error.strerror}.") from None
            claims = world.all_gather(marker.read_text(encoding="utf-8"))
        finally:
            with suppress(OSError):
                marker.unlink()
        leaders = [claims.index(text) for text in claims]
        return cls(leaders, world.rank)

    @property
    def leader(self) -> int:
        return self.leaders[self.rank]

    @property
    def is_leader(self) -> bool:
        return self.leader == self.rank

    @property
    def count(self) -> int:
        return len(set(self.leaders))

    def my_share(self, names: list[str]) -> list[str]:
        """This rank's share of `names`, divided among the ranks of its disk."""
        ranks_on_disk = [rank for rank, leader in enumerate(self.leaders) if leader == self.leader]
        return sorted(names)[ranks_on_disk.index(self.rank) :: len(ranks_on_disk)]
