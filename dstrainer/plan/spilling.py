"""How much of a run's state goes to the disk, and what that writes."""

from dataclasses import dataclass

from dstrainer.utils.sizes import parse_size
from dstrainer.zero.config.settings import Settings

# What a consumer drive sustains.
WRITE_BYTES_PER_SECOND = 1.5e9


@dataclass(frozen=True)
class Spill:
    """The bytes on disk."""

    masters: int = 0
    moments: int = 0
    ema: int = 0

    @property
    def total(self) -> int:
        return self.masters + self.moments + self.ema

    def on_node(self, settings: Settings, ranks: int) -> "Spill":
        """That of rank 0's node, if this is rank 0's."""
        ranks_with_ema = ranks if settings.config.ema.placement == "sharded" else 1
        return Spill(ranks * self.masters, ranks * self.moments, ranks_with_ema * self.ema)

    def written_per_step(self, settings: Settings) -> int:
        """On average, if each step updates every network once."""
        return self.masters + self.moments + -(-self.ema // settings.config.ema.every)


def spill_of(settings: Settings, masters: int, moments: int, ema: int) -> Spill:
    """What a rank with these bytes of state spills. They get its budget in this order, as in `StateStore`."""
    if settings.spill_dir is None:
        return Spill()
    room = parse_size("host_state_budget", settings.config.host_state_budget) or 0
    spilled = []
    for size in (masters, moments, ema):
        kept = min(size, room)
        room -= kept
        spilled.append(size - kept)
    return Spill(*spilled)
