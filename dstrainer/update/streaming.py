"""Bring windows of state into memory, wherever it lives, while the window before is being worked on."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch

from dstrainer.tensors.split import Halves, SplitMasters
from dstrainer.tensors.values import InMemory, Values
from dstrainer.update.scratch_file import Extent, OnDisk, ScratchFile

# One window is worked on, one is written behind it, and two are read ahead.
DISK_BUFFERS = 4
_READ_AHEAD = 2


class Span(NamedTuple):
    """A range of an array. One that is only read comes to the host; one that is written stays on its device."""

    values: Values
    start: int
    stop: int
    is_written: bool = False


def stream(windows: Sequence[Sequence[Span]]) -> Iterator[list[Any]]:
    """For each window, a tensor for each of its spans, or `Halves` for split masters. They last until the next window.

    Changes to a written span are stored when the next window is asked for, so run the iterator to its end. The high
    halves of split masters are only read: the caller writes the weights.
    """
    parts = [[part for span in window for part in _parts(span)] for window in windows]
    from_disk = _from_disk([[part for part in window if isinstance(part.values, OnDisk)] for window in parts])
    downloads = _downloaded([[_view(part) for part in window if _is_downloaded(part)] for window in parts])
    for window, read, downloaded in zip(windows, from_disk, downloads, strict=True):
        yield [_tensor_for(span, read, downloaded) for span in window]


def _parts(span: Span) -> list[Span]:
    values = span.values
    if isinstance(values, SplitMasters):
        return [Span(InMemory(values.weight), span.start, span.stop), span._replace(values=values.low)]
    return [span]


def _view(span: Span) -> torch.Tensor:
    return span.values.read(span.start, span.stop)


def _is_downloaded(span: Span) -> bool:
    return isinstance(span.values, InMemory) and not span.is_written and not span.values.tensor.is_cpu


def _tensor_for(span: Span, read: Iterator[torch.Tensor], downloaded: Iterator[torch.Tensor]) -> Any:
    if isinstance(span.values, SplitMasters):
        return Halves(*(_tensor_for(part, read, downloaded) for part in _parts(span)))
    if isinstance(span.values, OnDisk):
        return next(read)
    return next(downloaded) if _is_downloaded(span) else _view(span)


def _downloaded(windows: list[list[torch.Tensor]]) -> Iterator[Iterator[torch.Tensor]]:
    """Host copies of device tensors of one dtype. The device sends one window while the one before is in use."""
    first = next((window[0] for window in windows if window), None)
    if first is None:
        yield from (iter(()) for _ in windows)
        return
    longest = max(sum(map(len, window)) for window in windows)
    buffers = [torch.empty(longest, dtype=first.dtype, pin_memory=True) for _ in range(2)]

    def start(number: int) -> tuple[Sequence[torch.Tensor], torch.Event]:
        lengths = [len(tensor) for tensor in windows[number]]
        places = buffers[number % 2][: sum(lengths)].split(lengths)
        for place, tensor in zip(places, windows[number], strict=True):
            place.copy_(tensor, non_blocking=True)
        return places, torch.accelerator.current_stream().record_event()

    upcoming = start(0)
    for number in range(len(windows)):
        places, arrived = upcoming
        if number + 1 < len(windows):
            upcoming = start(number + 1)
        arrived.synchronize()
        yield iter(places)


class _Transfer(NamedTuple):
    """A span on disk, and its place in a buffer."""

    span: Span
    extent: Extent
    pages: torch.Tensor


def _from_disk(windows: list[list[Any]]) -> Iterator[Iterator[torch.Tensor]]:
    """A ring of buffers, which one thread fills from the file and another writes back."""
    file = next((window[0].values.file for window in windows if window), None)
    if file is None:
        yield from (iter(()) for _ in windows)
        return
    extents = [[span.values.extent(span.start, span.stop) for span in window] for window in windows]
    size = max(sum(extent.size for extent in window) for window in extents)
    reads: dict[int, Future[list[_Transfer]]] = {}
    writes: dict[int, Future[None]] = {}
    with file.buffers(DISK_BUFFERS, size) as ring:
        try:
            for number in range(-_READ_AHEAD, len(windows)):
                ahead = number + _READ_AHEAD
                if ahead < len(windows):
                    buffer = ring[ahead % DISK_BUFFERS]
                    last_use = writes.pop(ahead - DISK_BUFFERS, None)
                    reads[ahead] = file.reader.submit(_read, file, windows[ahead], extents[ahead], buffer, last_use)
                if number < 0:
                    continue
                transfers: Any = reads.pop(number).result()
                yield (each.span.values.view_in(each.pages, each.extent) for each in transfers)
                writes[number] = file.writer.submit(_write, file, transfers)
            for write in writes.values():
                write.result()
        finally:
            pending: list[Future[Any]] = [*reads.values(), *writes.values()]
            wait(pending)


def _read(
    file: ScratchFile, spans: list[Span], extents: list[Extent], buffer: torch.Tensor, last_use: Future[None] | None
) -> list[_Transfer]:
    if last_use:
        # This also hands on the error of that write.
        last_use.result()
    transfers = []
    used = 0
    for span, extent in zip(spans, extents, strict=True):
        pages = buffer[used : used + extent.size]
        file.read(extent.position, pages)
        transfers.append(_Transfer(span, extent, pages))
        used += extent.size
    return transfers


def _write(file: ScratchFile, transfers: list[_Transfer]) -> None:
    for transfer in transfers:
        if transfer.span.is_written:
            file.write(transfer.extent.position, transfer.pages)
