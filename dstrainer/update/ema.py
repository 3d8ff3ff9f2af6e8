"""An exponential moving average of the master weights, in fp32 in host memory or on disk."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dstrainer.config import EmaConfig, TrainConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.keys import split_key
from dstrainer.tensors.split import Halves
from dstrainer.tensors.values import InMemory, Values
from dstrainer.update.state_store import StateStore
from dstrainer.update.streaming import Span, stream
from dstrainer.update.windows import cut, grouped

# Tensors travel in bundles of at most this many elements: between two ranks, or from a device or a disk.
BUNDLE = 1 << 22

# Takes a range of EMA weights and the same range of masters, and writes to the first.
Merge = Callable[[torch.Tensor, torch.Tensor], object]


class _Range(NamedTuple):
    """Elements `offset` to `offset + length` of a parameter, which lie in `values` from `start` on."""

    values: Values
    offset: int
    length: int
    start: int = 0


@dataclass
class EmaRange:
    """The EMA weights of a contiguous range of one flattened parameter."""

    key: str
    offset: int
    values: Values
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

    def __init__(self, config: EmaConfig, fragments: Sequence[Fragment], store: StateStore) -> None:
        super().__init__(config, fragments)
        self.ranges = []
        for each in fragments:
            values = store.zeros(torch.float32, each.offset, each.length)
            self.ranges.append(EmaRange(each.key, each.offset, values, each.primary))
        self._averages = [_Range(each.values, each.offset, each.values.length) for each in self.ranges]

    def _merge_masters(self, merge: Merge) -> None:
        _merge(merge, self._averages, _read(_masters(self._fragments)))

    def write_to_weights(self) -> None:
        _merge(torch.Tensor.copy_, _weights(self._fragments), _read(self._averages))


class Rank0Ema(NetworkEma):
    """Rank 0 keeps the whole EMA, and the others send it their masters."""

    def __init__(self, config: EmaConfig, fragments: Sequence[Fragment], store: StateStore, world: HostGroup) -> None:
        super().__init__(config, fragments)
        self._world = world
        # Rank 0 gets a list for each rank, and the others none.
        of_ranks = world.gather([(each.key, each.offset, each.length, each.primary) for each in fragments])
        sizes: dict[str, int] = {}
        for of_rank in of_ranks:
            for key, offset, length, _ in of_rank:
                sizes[key] = max(offset + length, sizes.get(key, 0))
        whole = {key: store.zeros(torch.float32, 0, size) for key, size in sizes.items()}
        self.ranges = [EmaRange(key, 0, values) for key, values in whole.items()]
        # For each rank, the range that matches each of its fragments, and whether that is primary.
        self._by_rank: list[dict[_Range, bool]] = []
        for of_rank in of_ranks:
            own = {_Range(whole[key], offset, length, offset): primary for key, offset, length, primary in of_rank}
            self._by_rank.append(own)
        self._buffer = torch.empty(BUNDLE if world.size > 1 else 0)

    def _merge_masters(self, merge: Merge) -> None:
        masters = _masters([fragment for fragment in self._fragments if fragment.primary])
        if not self._world.is_main:
            self._send(masters, 0)
            return
        for rank, ranges in enumerate(self._by_rank):
            averages = [each for each, is_primary in ranges.items() if is_primary]
            _merge(merge, averages, _read(masters) if rank == 0 else self._receive(averages, rank))

    def write_to_weights(self) -> None:
        weights = _weights(self._fragments)
        if not self._world.is_main:
            _merge(torch.Tensor.copy_, weights, self._receive(weights, 0))
            return
        for rank in range(1, self._world.size):
            self._send(list(self._by_rank[rank]), rank)
        _merge(torch.Tensor.copy_, weights, _read(list(self._by_rank[0])))

    def _send(self, ranges: list[_Range], rank: int) -> None:
        for pieces in _read(ranges):
            message = self._buffer[: sum(map(len, pieces))]
            dist.send(torch.cat(list(pieces), out=message), rank, group=self._world.group)

    def _receive(self, targets: list[_Range], rank: int) -> Iterator[Sequence[torch.Tensor]]:
        """What the other rank sends for each bundle of the targets."""
        for bundle in _bundles(targets):
            lengths = [span.stop - span.start for span in bundle]
            message = self._buffer[: sum(lengths)]
            dist.recv(message, rank, group=self._world.group)
            yield message.split(lengths)


def _masters(fragments: Sequence[Fragment]) -> list[_Range]:
    return [_Range(each.master, each.offset, each.length) for each in fragments]


def _weights(fragments: Sequence[Fragment]) -> list[_Range]:
    return [_Range(InMemory(each.weight), each.offset, each.length) for each in fragments]


def _bundles(ranges: list[_Range], *, is_written: bool = False) -> list[list[Span]]:
    """The cuts follow from the offsets and lengths alone, so both sides of a transfer make the same."""
    spans = []
    for each in ranges:
        for start, stop in cut(each.offset, each.length, BUNDLE):
            spans.append(Span(each.values, each.start + start, each.start + stop, is_written))
    return grouped(spans, lambda span: span.stop - span.start, BUNDLE)


def _read(ranges: list[_Range]) -> Iterator[Sequence[torch.Tensor]]:
    """Each bundle's pieces in host memory, valid until the next is taken."""
    for pieces in stream(_bundles(ranges)):
        yield [piece.joined() if isinstance(piece, Halves) else piece for piece in pieces]


def _merge(merge: Merge, targets: list[_Range], sources: Iterator[Sequence[torch.Tensor]]) -> None:
    for target_pieces, source_pieces in zip(stream(_bundles(targets, is_written=True)), sources, strict=True):
        for target, source in zip(target_pieces, source_pieces, strict=True):
            merge(target, source)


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


def make_ema(config: TrainConfig, fragments: Sequence[Fragment], store: StateStore, world: HostGroup) -> Ema | None:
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
            networks[name] = Rank0Ema(options, by_network[name], store, world)
        else:
            networks[name] = ShardedEma(options, by_network[name], store)
    return Ema(networks) if networks else None
