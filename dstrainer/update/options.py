"""How a run keeps and updates its state. None of it changes a result."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class UpdateOptions:
    # Whether the state is on the host.
    offloaded: bool
    # Whether the update goes window by window and writes the weights itself, as under lean offload. The rest needs it.
    streams: bool = False
    splits_masters: bool = False
    # Whether it runs behind the next forward pass.
    overlaps: bool = False
    # The folder for state on disk, and the bytes of state that a rank keeps in memory all the same.
    spill_dir: Path | None = None
    host_budget: int = 0

    @property
    def owns_masters(self) -> bool:
        """Whether the update allocates the masters. Otherwise the engine does, as whole tensors."""
        return self.splits_masters or self.spill_dir is not None
