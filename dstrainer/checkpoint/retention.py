"""Which checkpoints are kept when old ones are pruned."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    # How many of the newest to keep; 0 keeps all.
    keep: int = 0
    # Multiples of `keep_every`, and `steps`, are kept however old they get.
    keep_every: int = 0
    steps: Collection[int] = ()
    # Each keep_every that the run had earlier, with the last step that it applied to.
    earlier_periods: Collection[tuple[int, int]] = ()

    def is_milestone(self, step: int) -> bool:
        """Whether that step's checkpoint is kept however old it gets."""
        if step in self.steps:
            return True
        periods = [self.keep_every]
        for period, last_step in self.earlier_periods:
            if step <= last_step:
                periods.append(period)
        return any(period and step % period == 0 for period in periods)

    def surplus(self, newest_first: list[int]) -> list[int]:
        """The steps to delete."""
        if not self.keep:
            return []
        return [step for step in newest_first[self.keep :] if not self.is_milestone(step)]
