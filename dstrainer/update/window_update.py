"""The update as a stream over windows: fetch a window's state, step it, and send its new weights on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dstrainer.optim.moments import Moments
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.keys import split_key
from dstrainer.update.fragment_optimizer import FragmentOptimizer, Operands
from dstrainer.update.streaming import Span, stream
from dstrainer.update.windows import cut, grouped

# Takes the parameters whose new weights are complete, or queued on the current stream.
OnWritten = Callable[[list[str]], None]


@dataclass
class _Piece:
    """A range within a fragment."""

    fragment: Fragment
    # The whole fragment's.
    gradient: torch.Tensor
    start: int
    stop: int

    def spans(self) -> Iterator[Span]:
        fragment = self.fragment
        assert fragment.moments is not None
        yield Span(fragment.master, self.start, self.stop, is_written=True)
        for name, array in fragment.moments.arrays.items():
            first, end = fragment.moments.range_in(name, fragment.offset + self.start, fragment.offset + self.stop)
            yield Span(array, first, end, is_written=True)

    def operands(self, fetched: Iterator[Any], step: int, *, writes_weights: bool) -> Operands:
        """`fetched` gives the tensors of `spans`."""
        fragment = self.fragment
        assert fragment.moments is not None
        master = next(fetched)
        tensors = {name: next(fetched) for name in fragment.moments.arrays}
        moments = Moments(fragment.moments.encoding, fragment.offset + self.start, self.stop - self.start, tensors)
        gradient = self.gradient[self.start : self.stop]
        output = None
        if writes_weights:
            output = fragment.weight[self.start : self.stop] if fragment.weight.is_cpu else gradient
        return Operands(fragment, step, master, gradient, moments, output)


@dataclass
class WindowUpdate:
    """One update, with all that it needs, so that it can run on another thread.

    A weight on a device gets there by way of its gradient's memory, in an upload that is queued on the current stream.
    The host must not write there until the stream has passed it.
    """

    # In the order in which they are updated.
    gradients: Sequence[tuple[Fragment, torch.Tensor]]
    # By network.
    optimizers: Mapping[str, FragmentOptimizer]
    scales: Mapping[str, float]
    # By parameter, its updates before this one.
    steps: Mapping[str, int]
    # None for one window of whole fragments, whose weights the engine then casts from the masters.
    window: int | None

    @torch.no_grad()
    def run(self, on_written: OnWritten = lambda keys: None) -> None:
        windows = self._windows()
        spans = [[span for piece in window for span in piece.spans()] for window in windows]
        for window, fetched in zip(windows, stream(spans), strict=True):
            self._step(window, iter(fetched))
            if self.window:
                _upload(window)
            on_written([piece.fragment.key for piece in window if piece.stop == piece.fragment.length])

    def _windows(self) -> list[list[_Piece]]:
        if self.window is None:
            return [[_Piece(fragment, gradient, 0, fragment.length) for fragment, gradient in self.gradients]]
        pieces = []
        for fragment, gradient in self.gradients:
            for start, stop in cut(fragment.offset, fragment.length, self.window):
                pieces.append(_Piece(fragment, gradient, start, stop))
        return grouped(pieces, lambda piece: piece.stop - piece.start, self.window)

    def _step(self, window: list[_Piece], fetched: Iterator[Any]) -> None:
        by_network = defaultdict(list)
        for piece in window:
            key = piece.fragment.key
            network, _ = split_key(key)
            by_network[network].append(piece.operands(fetched, self.steps[key], writes_weights=bool(self.window)))
        for network, ranges in by_network.items():
            self.optimizers[network].step(ranges, self.scales[network])


def _upload(window: list[_Piece]) -> None:
    for piece in window:
        weight = piece.fragment.weight
        if not weight.is_cpu:
            weight[piece.start : piece.stop].copy_(piece.gradient[piece.start : piece.stop], non_blocking=True)
