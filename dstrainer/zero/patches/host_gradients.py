"""Sum a step's gradients in host memory, so that each crosses the bus once and none goes back.

To accumulate an offloaded gradient, DeepSpeed uploads the sum so far, adds on the device, and downloads the result.

We download a parameter's first gradient of a step straight into its place in the host gradient buffer. A later one is
downloaded into a small staging buffer, from which the host adds it. A staging buffer as large as the gradient would
spare some waits, but double its memory. `LeanOffload` is the caller.

No update can begin before the norm is known. So each sum is measured once it is complete, while backward goes on.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from dstrainer.errors import UserError
from dstrainer.optim import kernel

# Each of the two staging buffers holds this fraction of the gradient. So a micro-batch after a step's first waits for
# the device this many times, whatever the size of the model and the number of its tensors.
STAGING_PARTS = 24

# Makes a flat host tensor of a length and a dtype.
Allocate = Callable[[int, torch.dtype], torch.Tensor]
# Says, without waiting, whether a gradient has reached its sum.
HasEnded = Callable[[], bool]


class HostGradients:
    """Accumulates gradients that are on the host already, as in a run on the CPU.

    `sums` maps each parameter of which this rank updates a part to its range of the host gradient buffer.
    """

    def __init__(self, sums: Mapping[nn.Parameter, torch.Tensor]) -> None:
        self._sums = sums
        self._arrived: set[nn.Parameter] = set()
        # Whether this is a step's last backward pass. It decides only when a sum is measured.
        self.is_last_pass = True
        # While the networks compute with the EMA weights, the buffer may hold the masters' upper halves.
        self.is_lent = False
        # The sum of squares of each sum that has not changed since it was measured.
        self._squares: dict[nn.Parameter, float] = {}
        # The sums that await measuring, in the order in which their last transfers end.
        self._unmeasured: dict[nn.Parameter, HasEnded] = {}

    def add(self, parameter: nn.Parameter, gradient: torch.Tensor) -> None:
        """Add this rank's part of a reduced gradient to its sum. Do not write to it until it has been released."""
        if self.is_lent:
            raise UserError(
                "A backward pass inside ema_weights() has reached a trained parameter. Use torch.autograd.grad for "
                "the tensors that you need, or torch.no_grad()."
            )
        is_first = parameter not in self._arrived
        self._arrived.add(parameter)
        # Reentrant recomputation may bring a parameter several gradients in one pass.
        self._squares.pop(parameter, None)
        self._unmeasured.pop(parameter, None)
        has_ended = self._transfer(self._sums[parameter], gradient.detach(), is_first)
        if self.is_last_pass:
            self._unmeasured[parameter] = has_ended
            self._measure_complete_sums()

    def release(self, keep: int = 0) -> None:
        """Drop the references to the gradients that were added, the oldest first, so that their memory can be reused.

        If `keep` is not 0, stop when at most that many elements are left, or only the newest gradient.
        """

    def finish(self) -> dict[nn.Parameter, float]:
        """Complete the sums, which the host may then read and write. The next `add` begins another step.

        Returns each one's sum of squares.
        """
        self._wait()
        squares = self._squares
        for parameter, total in self._sums.items():
            if parameter not in self._arrived:
                total.zero_()
                squares[parameter] = 0.0
            elif parameter not in squares:
                squares[parameter] = kernel.sum_of_squares(total)
        self._forget()
        return squares

    def discard(self) -> None:
        """Drop what has been added since the last step."""
        if self._arrived:
            self._wait()
            self._forget()

    def _forget(self) -> None:
        self._arrived.clear()
        self._unmeasured.clear()
        self._squares = {}

    def _measure_complete_sums(self) -> None:
        while self._unmeasured:
            parameter, has_ended = next(iter(self._unmeasured.items()))
            if not has_ended():
                return
            del self._unmeasured[parameter]
            self._squares[parameter] = kernel.sum_of_squares(self._sums[parameter])

    def _transfer(self, total: torch.Tensor, gradient: torch.Tensor, is_first: bool) -> HasEnded:
        if is_first:
            total.copy_(gradient)
        else:
            total.add_(gradient)
        return lambda: True

    def _wait(self) -> None:
        """Wait until every transfer has reached its sum."""


class DownloadedGradients(HostGradients):
    """Accumulates gradients from a device. They are copied on a stream of their own, during the backward pass."""

    def __init__(self, sums: Mapping[nn.Parameter, torch.Tensor], device: torch.device, allocate: Allocate) -> None:
        super().__init__(sums)
        self._stream = torch.Stream(device)
        # The gradients that are being copied, each with the event that follows its copy.
        self._in_flight: deque[tuple[torch.Tensor, torch.Event]] = deque()
        self._elements_in_flight = 0
        lengths: Counter[torch.dtype] = Counter()
        for total in sums.values():
            lengths[total.dtype] += len(total)
        self._staging = {
            dtype: _Staging(math.ceil(length / STAGING_PARTS), allocate, self._stream)
            for dtype, length in lengths.items()
        }

    def release(self, keep: int = 0) -> None:
        min_in_flight = 1 if keep else 0
        while self._elements_in_flight > keep and len(self._in_flight) > min_in_flight:
            gradient, copied = self._in_flight.popleft()
            # The device waits for the copy, and the host does not. With record_stream instead, a backward pass that is
            # faster than the bus would pile up the whole gradient on the device.
            torch.accelerator.current_stream().wait_event(copied)
            self._elements_in_flight -= len(gradient)

    def _transfer(self, total: torch.Tensor, gradient: torch.Tensor, is_first: bool) -> HasEnded:
        # This also orders the copy after the last update's upload, which read the same host memory.
        self._stream.wait_stream(torch.accelerator.current_stream())
        staging = self._staging[total.dtype]
        with self._stream:
            if is_first:
                total.copy_(gradient, non_blocking=True)
            else:
                staging.download(total, gradient)
        copied = self._stream.record_event()
        self._in_flight.append((gradient, copied))
        self._elements_in_flight += len(gradient)
        return copied.query if is_first else partial(staging.has_added, staging.downloaded)

    def _wait(self) -> None:
        self.release()
        # The whole device: under ZeRO-3 another stream may still be gathering weights that the update overwrites.
        torch.accelerator.synchronize()
        for staging in self._staging.values():
            staging.add_all()


@dataclass
class _StagingBuffer:
    """Host memory into which gradients are downloaded, one behind the other."""

    memory: torch.Tensor
    used: int = 0
    # Each range of a sum, with the range of `memory` that is to be added to it.
    pending: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    # Follows the last copy into a full buffer.
    filled: torch.Event | None = None

    def add_pending(self) -> None:
        """Add the contents to the sums and empty the buffer. Its copies must have ended."""
        for total, gradient in self.pending:
            total.add_(gradient)
        self.pending.clear()
        self.used = 0
        self.filled = None


@dataclass
class _Staging:
    """Two host buffers: the device fills one while the host adds the other to the sums."""

    length: int
    allocate: Allocate
    stream: torch.Stream
    # The one that is being filled comes first. A run without accumulation never has any.
    buffers: list[_StagingBuffer] = field(default_factory=list)
    # Elements, since the run began.
    downloaded: int = 0

    def has_added(self, elements: int) -> bool:
        """Whether the first so many of the downloaded elements have been added to their sums."""
        return self.downloaded - sum(buffer.used for buffer in self.buffers) >= elements

    def download(self, total: torch.Tensor, gradient: torch.Tensor) -> None:
        """Start copying a gradient that is to be added to `total`, in as many pieces as it takes."""
        if not self.buffers:
            self.buffers = [_StagingBuffer(self.allocate(self.length, total.dtype)) for _ in range(2)]
        start = 0
        while start < len(gradient):
            buffer = self._buffer_with_room()
            stop = min(len(gradient), start + self.length - buffer.used)
            destination = buffer.memory.narrow(0, buffer.used, stop - start)
            destination.copy_(gradient[start:stop], non_blocking=True)
            buffer.pending.append((total[start:stop], destination))
            buffer.used += stop - start
            self.downloaded += stop - start
            start = stop

    def add_all(self) -> None:
        """Add what is left in both buffers. Call once the stream is idle."""
        # The older first, since the order of the additions decides how they round.
        for buffer in reversed(self.buffers):
            buffer.add_pending()

    def _buffer_with_room(self) -> _StagingBuffer:
        """The current buffer or, if that is full, the other one, once its copies have ended and been added."""
        current, older = self.buffers
        if current.used < self.length:
            return current
        current.filled = self.stream.record_event()
        if older.filled is not None:
            older.filled.synchronize()
            older.add_pending()
        self.buffers.reverse()
        return older
