"""A fragment's optimizer state, wherever its tensors are kept."""

from dataclasses import dataclass

from dstrainer.optim.moments import Encoding, Moments, stored_range
from dstrainer.tensors.values import Values


@dataclass
class StoredMoments:
    """Like `Moments`, of elements `offset` to `offset + length` of the parameter."""

    encoding: Encoding
    offset: int
    length: int
    arrays: dict[str, Values]

    def range_in(self, name: str, start: int, stop: int) -> tuple[int, int]:
        """Where elements `start` to `stop` of the parameter lie in that array."""
        if stop - start == self.length:
            return 0, self.arrays[name].length
        return stored_range(name, self.offset, start, stop)

    def read(self, start: int, stop: int) -> Moments:
        """The state of elements `start` to `stop` of the parameter. To change it, `write` it back."""
        tensors = {name: array.read(*self.range_in(name, start, stop)) for name, array in self.arrays.items()}
        return Moments(self.encoding, start, stop - start, tensors)

    def write(self, moments: Moments) -> None:
        for name, tensor in moments.tensors.items():
            first, _ = self.range_in(name, moments.offset, moments.stop)
            self.arrays[name].write(first, tensor)
