"""Which ranks share a disk."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dstrainer.distributed.host_group import World
from dstrainer.errors import UserError
from dstrainer.utils.atomic_files import claim


@dataclass(frozen=True)
class Disks:
    """A disk's keeper is the first of the ranks that see it, and commits and prunes the checkpoints on it."""

    # By rank.
    keepers: list[int]
    rank: int

    @classmethod
    def find(cls, folder: Path, world: World) -> "Disks":
        """The ranks that find the same marker in the folder share a disk."""
        marker = folder / f".disk-{world.broadcast(secrets.token_hex(8))}"
        try:
            with world.together():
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
    def keeper(self) -> int:
        return self.keepers[self.rank]

    @property
    def is_keeper(self) -> bool:
        return self.keeper == self.rank

    @property
    def count(self) -> int:
        return len(set(self.keepers))

    def my_share(self, names: list[str]) -> list[str]:
        """Divides work among the ranks of this disk."""
        mates = [rank for rank, keeper in enumerate(self.keepers) if keeper == self.keeper]
        return sorted(names)[mates.index(self.rank) :: len(mates)]
