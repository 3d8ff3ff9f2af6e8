"""Which checkpoints stay."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    # So many of the newest; 0 keeps all.
    keep: int = 0
    keep_every: int = 0
    steps: Collection[int] = ()
    # Each keep_every that the run had earlier, with the last step that it applied to.
    earlier_periods: Collection[tuple[int, int]] = ()

    def is_milestone(self, step: int) -> bool:
        """Whether it stays however old it gets."""
        periods = [self.keep_every, *(period for period, last in self.earlier_periods if step <= last)]
        return step in self.steps or any(period and step % period == 0 for period in periods)

    def surplus(self, newest_first: list[int]) -> list[int]:
        if not self.keep:
            return []
        return [step for step in newest_first[self.keep :] if not self.is_milestone(step)]
