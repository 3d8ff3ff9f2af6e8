"""Keep the inputs of recomputed modules in host memory, and copy them on a stream of their own.

A module's inputs go down while it runs, and come back while the module after it is recomputed. So the device holds the
inputs of one module more than it would with copies on the computing stream. The host never waits.
"""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import nn

# An activation as it is kept until the backward pass, and the device that it came from.
Stashed = tuple[torch.Tensor, torch.device]


def to_host(tensor: torch.Tensor) -> Stashed:
    """Start copying an activation to host memory, on the current stream."""
    if stays_on_device(tensor):
        return tensor, tensor.device
    on_host = torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)
    # The copy back is queued on the same stream, and the host never reads it.
    return on_host.copy_(tensor.detach(), non_blocking=True), tensor.device


def from_host(saved: Stashed) -> torch.Tensor:
    tensor, device = saved
    return tensor.to(device, non_blocking=True)


def stays_on_device(tensor: torch.Tensor) -> bool:
    # What needs no gradient, such as a mask or a position table, is shared by the layers and stays anyway.
    return not tensor.requires_grad or isinstance(tensor, nn.Parameter)


class _Transfer:
    """Copies on the side stream. It keeps their tensors until the stream that allocated them has waited."""

    def __init__(self, side: torch.Stream, sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        self.computing_stream = torch.accelerator.current_stream()
        self.targets = targets
        self._sources = sources
        # Queued work may still be writing a source, or using the block that a target has just been given.
        side.wait_stream(self.computing_stream)
        with side:
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
        # Makes the device wait, and not the host. It also runs if the transfer is dropped, before its memory is freed.
        # With record_stream instead, a pass that is faster than the bus would pile up its activations on the device.
        self.wait = weakref.finalize(self, self.computing_stream.wait_event, side.record_event())


@dataclass(eq=False)
class _Call:
    """The offloaded inputs of one call of a module. Only the autograd graph keeps it alive."""

    number: int
    on_host: list[torch.Tensor] = field(default_factory=list)
    downloads: list[_Transfer] = field(default_factory=list)
    prefetch: _Transfer | None = None
    # Those that are back on the device and that autograd has yet to take, by their place in `on_host`.
    arrived: dict[int, torch.Tensor] = field(default_factory=dict)


class _Offloaded(NamedTuple):
    call: _Call
    place: int


class ActivationOffload:
    """Serves all of a task's networks, since one backward pass may go through several."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._calls: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
        self._last_prefetched = -1

    @contextmanager
    def around_call(self) -> Iterator[None]:
        """Offload the tensors that are saved for backward within the block: the inputs of one recomputed module."""
        call = _Call(next(self._numbers))
        try:
            with torch.autograd.graph.saved_tensors_hooks(partial(self._pack, call), self._unpack):
                yield
        finally:
            while call.downloads:
                call.downloads.pop().wait()

    @cached_property
    def _stream(self) -> torch.Stream:
        """One for both directions, which orders each upload after its download."""
        return torch.Stream(torch.accelerator.current_stream().device)

    def _pack(self, call: _Call, tensor: torch.Tensor) -> _Offloaded | Stashed:
        if tensor.is_cpu or stays_on_device(tensor):
            return to_host(tensor)
        # The module may write to its input while the copy is under way, as an in-place activation function does.
        snapshot = tensor.detach().clone()
        on_host = torch.empty_like(snapshot, device="cpu", pin_memory=True)
        call.downloads.append(_Transfer(self._stream, [snapshot], [on_host]))
        call.on_host.append(on_host)
        self._calls[call.number] = call
        return _Offloaded(call, len(call.on_host) - 1)

    def _unpack(self, saved: _Offloaded | Stashed) -> torch.Tensor:
        if not isinstance(saved, _Offloaded):
            return from_host(saved)
        call, place = saved
        # A retained graph asks again in each backward pass.
        if place not in call.arrived:
            self._receive(call)
            self._prefetch_before(call)
        return call.arrived.pop(place)

    def _receive(self, call: _Call) -> None:
        """Bring all of the call's inputs to the device, for use on the current stream."""
        upload = call.prefetch
        call.prefetch = None
        if upload is None or upload.computing_stream != torch.accelerator.current_stream():
            upload = self._upload(call)
        upload.wait()
        call.arrived = dict(enumerate(upload.targets))

    def _prefetch_before(self, call: _Call) -> None:
        """Guess that the latest earlier call is recomputed next. A wrong guess costs a copy, and is dropped here."""
        if guessed := self._calls.get(self._last_prefetched):
            guessed.prefetch = None
        earlier = [number for number in self._calls if number < call.number]
        self._last_prefetched = max(earlier, default=-1)
        if guessed := self._calls.get(self._last_prefetched):
            guessed.prefetch = self._upload(guessed)

    def _upload(self, call: _Call) -> _Transfer:
        on_device = [torch.empty_like(tensor, device=self._stream.device) for tensor in call.on_host]
        return _Transfer(self._stream, call.on_host, on_device)
