"""How a causal Wan transformer divides a clip into chunks. The docstring is text of `--help`."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Causal:
    """Generate chunk by chunk, each chunk attending only to itself and to earlier ones.

    Args:
        enabled: Make the student causal. The teacher and the fake score always see the whole clip.
        chunk: Latent frames in a chunk.
        window: The most latent frames that a chunk attends to, its own and the sink included; 0 is all.
        sink: With a window, this many of the clip's first latent frames always stay in it.
    """

    enabled: bool = False
    chunk: int = 3
    window: int = 0
    sink: int = 1

    def chunks(self, start: int, stop: int) -> list[range]:
        """The chunks of a range of latent frames. The last one may be short."""
        size = self.chunk if self.enabled else stop - start
        return [range(first, min(first + size, stop)) for first in range(start, stop, size)]

    def past_of(self, start: int) -> list[int]:
        """The earlier frames that the chunk which begins at `start` attends to."""
        oldest = start + self.chunk + self.sink - self.window if self.window else 0
        return [frame for frame in range(start) if frame < self.sink or frame >= oldest]
