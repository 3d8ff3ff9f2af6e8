"""How a causal Wan transformer divides a clip into chunks. The docstring is text of `--help`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(kw_only=True)
class Causal:
    """Generate chunk by chunk, each chunk attending only to itself and to earlier ones.

    Args:
        enabled: Make the student causal. The teacher and the fake score always see the whole clip.
        chunk: Latent frames in a chunk.
        window: The most latent frames that a chunk attends to, its own and the sink included; 0 is all.
        sink: With a window, this many of the clip's first latent frames always stay in it.
        positions: Whether RoPE numbers a frame by its place in the clip or in the window, which never grows.
    """

    enabled: bool = False
    chunk: int = 3
    window: int = 0
    sink: int = 1
    positions: Literal["clip", "window"] = "clip"

    @property
    def positions_follow_window(self) -> bool:
        """Whether every late chunk is attended to alike, so that a rollout can go on for any length."""
        return self.enabled and self.window > 0 and self.positions == "window"

    def chunks(self, start: int, stop: int) -> list[range]:
        """The chunks of a range of latent frames. The last one may be short."""
        size = self.chunk if self.enabled else stop - start
        return [range(first, min(first + size, stop)) for first in range(start, stop, size)]

    def past_of(self, start: int) -> list[int]:
        """The earlier frames that the chunk which begins at `start` attends to."""
        oldest = start + self.chunk + self.sink - self.window if self.window else 0
        return [*range(min(self.sink, start)), *range(max(self.sink, oldest), start)]
