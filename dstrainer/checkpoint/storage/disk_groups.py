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
    """A disk's leader is the first of the ranks that see it, and commits and prunes the checkpoints on it."""

    # By rank.
    leaders: list[int]
    rank: int

    @classmethod
    def find(cls, folder: Path, world: HostGroup) -> "DiskGroups":
        """The ranks that find the same marker in the folder share a disk."""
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
        first = {text: rank for rank, text in reversed(list(enumerate(claims)))}
        return cls([first[text] for text in claims], world.rank)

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
        """Divides work among the ranks of this disk."""
        mates = [rank for rank, leader in enumerate(self.leaders) if leader == self.leader]
        return sorted(names)[mates.index(self.rank) :: len(mates)]
