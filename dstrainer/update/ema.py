"""An exponential moving average of the master weights, in fp32 in host memory."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist

from dstrainer.config import EmaConfig, TrainConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.keys import split_key

# Tensors travel in bundles of at most this many elements: between two ranks, or from a device to the host.
BUNDLE = 1 << 22

# Takes a range of EMA weights and the same range of masters, and writes to the first.
Merge = Callable[[torch.Tensor, torch.Tensor], object]


@dataclass
class EmaRange:
    """The EMA weights of a contiguous range of one flattened parameter."""

    key: str
    offset: int
    values: torch.Tensor
    # Whether this rank is the one that saves it.
    primary: bool = True


class NetworkEma(ABC):
    """One network's EMA. All ranks make the same calls."""

    # Those that this rank keeps.
    ranges: list[EmaRange]

    def __init__(self, config: EmaConfig, fragments: Sequence[Fragment]) -> None:
        self._config = config
        self._fragments = fragments
        self.steps = 0
        self.steps_since_update = 0

    def reset(self) -> None:
        """Start again from the masters."""
        self.steps = 0
        self.steps_since_update = 0
        self._merge_masters(torch.Tensor.copy_)

    def count_update(self) -> None:
        """Note an update of the masters, and move the EMA towards them if --ema.every says so."""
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
        """Put the EMA weights into each fragment's `weight`."""


class ShardedEma(NetworkEma):
    """Each rank keeps the EMA of its own fragments, and sends nothing."""

    def __init__(self, config: EmaConfig, fragments: Sequence[Fragment]) -> None:
        super().__init__(config, fragments)
        self.ranges = [EmaRange(each.key, each.offset, torch.empty(each.length), each.primary) for each in fragments]

    def _merge_masters(self, merge: Merge) -> None:
        averages = [each.values for each in self.ranges]
        for average, master in _paired(averages, [fragment.master for fragment in self._fragments]):
            merge(average, master)

    def write_to_weights(self) -> None:
        for average, fragment in zip(self.ranges, self._fragments, strict=True):
            fragment.weight.copy_(average.values)


class Rank0Ema(NetworkEma):
    """Rank 0 keeps the whole EMA, and the others send it their masters."""

    def __init__(self, config: EmaConfig, fragments: Sequence[Fragment], world: HostGroup) -> None:
        super().__init__(config, fragments)
        self._world = world
        # Rank 0 gets a list for each rank, and the others none.
        of_ranks = world.gather([(each.key, each.offset, each.stop, each.primary) for each in fragments])
        sizes: dict[str, int] = {}
        for of_rank in of_ranks:
            for key, _, stop, _ in of_rank:
                sizes[key] = max(stop, sizes.get(key, 0))
        whole = {key: torch.empty(size) for key, size in sizes.items()}
        self.ranges = [EmaRange(key, 0, values) for key, values in whole.items()]
        # For each rank, the views that match its fragments.
        self._views_by_rank: list[list[EmaRange]] = []
        for of_rank in of_ranks:
            views = [EmaRange(key, start, whole[key][start:stop], primary) for key, start, stop, primary in of_rank]
            self._views_by_rank.append(views)
        self._buffer = torch.empty(BUNDLE if world.size > 1 else 0)

    def _merge_masters(self, merge: Merge) -> None:
        masters = [fragment.master for fragment in self._fragments if fragment.primary]
        if not self._world.is_main:
            self._send(masters, 0)
            return
        for rank, views in enumerate(self._views_by_rank):
            averages = [view.values for view in views if view.primary]
            pairs = _paired(averages, masters) if rank == 0 else self._receive(averages, rank)
            for average, master in pairs:
                merge(average, master)

    def write_to_weights(self) -> None:
        weights = [fragment.weight for fragment in self._fragments]
        if self._world.is_main:
            for rank in range(1, self._world.size):
                self._send([view.values for view in self._views_by_rank[rank]], rank)
            pairs = _paired(weights, [view.values for view in self._views_by_rank[0]])
        else:
            pairs = self._receive(weights, 0)
        for weight, average in pairs:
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
    """The tensors' pieces, in groups of at most BUNDLE elements."""
    bundle: list[torch.Tensor] = []
    size = 0
    for piece in _pieces(tensors):
        if size + piece.numel() > BUNDLE:
            yield bundle
            bundle = []
            size = 0
        bundle.append(piece)
        size += piece.numel()
    if bundle:
        yield bundle


@dataclass
class Ema:
    """The EMAs of the networks that keep one."""

    networks: dict[str, NetworkEma]

    @property
    def ranges(self) -> list[EmaRange]:
        """Those that this rank keeps."""
        return [each for ema in self.networks.values() for each in ema.ranges]

    def counts(self) -> dict[str, Any]:
        """The counters for a checkpoint: the first network's, and under `networks` each one's."""
        of_networks = {}
        for name, ema in self.networks.items():
            of_networks[name] = {"steps": ema.steps, "steps_since_update": ema.steps_since_update}
        first = next(iter(of_networks.values()))
        return {**first, "networks": of_networks}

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
    """None if no network keeps an EMA. The values are undefined until they are reset or loaded. Call on all ranks."""
    by_network: dict[str, list[Fragment]] = defaultdict(list)
    for fragment in fragments:
        network, _ = split_key(fragment.key)
        by_network[network].append(fragment)
    # A rank may hold nothing of a network.
    names = set().union(*world.all_gather(set(by_network)))
    networks: dict[str, NetworkEma] = {}
    for name in sorted(names):
        options = config.of_network(name).ema
        if not options.decay:
            continue
        if options.placement == "rank0":
            networks[name] = Rank0Ema(options, by_network[name], world)
        else:
            networks[name] = ShardedEma(options, by_network[name])
    return Ema(networks) if networks else None
