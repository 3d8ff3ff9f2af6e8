"""An exponential moving average of the master weights, in fp32 in host memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import torch
import torch.distributed as dist

from dstrainer.config import EmaConfig, TrainConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.keys import split_key

# The most elements that are in flight between two ranks, or between a device and the host.
BUNDLE = 1 << 22

Merge = Callable[[torch.Tensor, torch.Tensor], object]


@dataclass
class EmaRange:
    key: str
    offset: int
    values: torch.Tensor
    primary: bool = True


class NetworkEma(ABC):
    """One network's average. All ranks make the same calls. `averages` are the ranges that this rank keeps."""

    averages: list[EmaRange]

    def __init__(self, config: EmaConfig, fragments: Sequence[Fragment]) -> None:
        self._config, self._fragments = config, fragments
        self.steps = 0
        self.steps_since_update = 0

    def reset(self) -> None:
        """Start again from the masters."""
        self.steps = self.steps_since_update = 0
        self._merge_masters(torch.Tensor.copy_)

    def count_update(self) -> None:
        self.steps += 1
        self.steps_since_update += 1
        if self.steps_since_update < self._config.every:
            return
        decay = self._config.decay
        if self._config.warmup:
            decay = min(decay, (1 + self.steps) / (10 + self.steps))
        weight = 1 - decay**self.steps_since_update
        self.steps_since_update = 0
        self._merge_masters(lambda average, master: average.lerp_(master, weight))

    @abstractmethod
    def _merge_masters(self, merge: Merge) -> None:
        """Call `merge(average, master)` for every range that this rank keeps, with both in host memory."""

    @abstractmethod
    def write_to_weights(self) -> None:
        """Put the average into each fragment's `weight`."""


class ShardedEma(NetworkEma):
    def __init__(self, config: EmaConfig, fragments: Sequence[Fragment]) -> None:
        super().__init__(config, fragments)
        self.averages = [EmaRange(each.key, each.offset, torch.empty(each.length), each.primary) for each in fragments]

    def _merge_masters(self, merge: Merge) -> None:
        averages = [average.values for average in self.averages]
        for average, master in _paired(averages, [fragment.master for fragment in self._fragments]):
            merge(average, master)

    def write_to_weights(self) -> None:
        for average, fragment in zip(self.averages, self._fragments, strict=True):
            fragment.weight.copy_(average.values)


class Rank0Ema(NetworkEma):
    def __init__(self, config: EmaConfig, fragments: Sequence[Fragment], world: HostGroup) -> None:
        super().__init__(config, fragments)
        self._world = world
        # On rank 0, every rank's ranges; on the others, nothing.
        ranges = world.gather([(each.key, each.offset, each.stop, each.primary) for each in fragments])
        sizes: dict[str, int] = {}
        for key, _, stop, _ in (each for of_rank in ranges for each in of_rank):
            sizes[key] = max(stop, sizes.get(key, 0))
        whole = {key: torch.empty(size) for key, size in sizes.items()}
        self.averages = [EmaRange(key, 0, values) for key, values in whole.items()]
        self._views = [
            [(whole[key][start:stop], primary) for key, start, stop, primary in of_rank] for of_rank in ranges
        ]
        self._buffer = torch.empty(BUNDLE if world.size > 1 else 0)

    def _merge_masters(self, merge: Merge) -> None:
        masters = [fragment.master for fragment in self._fragments if fragment.primary]
        if not self._world.is_main:
            self._send(masters, 0)
        for rank, views in enumerate(self._views):
            averages = [view for view, primary in views if primary]
            for average, master in self._receive(averages, rank) if rank else _paired(averages, masters):
                merge(average, master)

    def write_to_weights(self) -> None:
        weights = [fragment.weight for fragment in self._fragments]
        averages = [[view for view, _ in views] for views in self._views]
        for rank in range(1, len(averages)):
            self._send(averages[rank], rank)
        for weight, average in _paired(weights, averages[0]) if self._world.is_main else self._receive(weights, 0):
            weight.copy_(average)

    def _send(self, tensors: list[torch.Tensor], rank: int) -> None:
        pieces = _pieces_on_host(tensors)
        for bundle in _bundles(tensors):
            message, places = _places_in(self._buffer, bundle)
            for place in places:
                place.copy_(next(pieces))
            dist.send(message, rank, group=self._world.group)

    def _receive(self, targets: list[torch.Tensor], rank: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each piece of the targets, with the values that the other rank sent for it."""
        for bundle in _bundles(targets):
            message, places = _places_in(self._buffer, bundle)
            dist.recv(message, rank, group=self._world.group)
            yield from zip(bundle, places, strict=True)


def _places_in(buffer: torch.Tensor, bundle: list[torch.Tensor]) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
    """The part of the buffer that the bundle fills, and each piece's part of that."""
    lengths = [piece.numel() for piece in bundle]
    filled = buffer[: sum(lengths)]
    return filled, filled.split(lengths)


def _pieces(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    return (piece for tensor in tensors for piece in tensor.split(BUNDLE))


def _pieces_on_host(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The pieces' values, each valid until the next is taken. A device sends one bundle while the last is in use."""
    if all(tensor.is_cpu for tensor in tensors):
        yield from _pieces(tensors)
        return
    buffers = [torch.empty(BUNDLE, pin_memory=True) for _ in range(2)]
    arrived: Sequence[torch.Tensor] = ()
    for bundle, buffer in zip(_bundles(tensors), cycle(buffers)):
        _, places = _places_in(buffer, bundle)
        for place, piece in zip(places, bundle, strict=True):
            place.copy_(piece, non_blocking=True)
        yield from arrived
        torch.accelerator.current_stream().synchronize()
        arrived = places
    yield from arrived


def _paired(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each piece of the targets, with the same piece of the sources in host memory."""
    return zip(_pieces(targets), _pieces_on_host(sources), strict=True)


def _bundles(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bundle: list[torch.Tensor] = []
    size = 0
    for piece in _pieces(tensors):
        if size + piece.numel() > BUNDLE:
            yield bundle
            bundle, size = [], 0
        bundle.append(piece)
        size += piece.numel()
    if bundle:
        yield bundle


@dataclass
class Ema:
    """The averages of the networks that keep one."""

    networks: dict[str, NetworkEma]

    @property
    def averages(self) -> list[EmaRange]:
        return [average for ema in self.networks.values() for average in ema.averages]

    def reset(self) -> None:
        for ema in self.networks.values():
            ema.reset()

    def count_update(self, updated: Iterable[str]) -> None:
        for network in updated:
            if network in self.networks:
                self.networks[network].count_update()

    def write_to_weights(self) -> None:
        for ema in self.networks.values():
            ema.write_to_weights()


def make_ema(config: TrainConfig, fragments: Sequence[Fragment], world: HostGroup) -> Ema | None:
    """The averages are undefined until they are reset or loaded."""
    networks: dict[str, NetworkEma] = {}
    # A rank may hold nothing of a network.
    for name in sorted(set().union(*world.all_gather({split_key(each.key)[0] for each in fragments}))):
        options, own = config.of_network(name).ema, [each for each in fragments if split_key(each.key)[0] == name]
        if options.decay:
            networks[name] = Rank0Ema(options, own, world) if options.placement == "rank0" else ShardedEma(options, own)
    return Ema(networks) if networks else None
