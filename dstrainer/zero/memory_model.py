"""What DeepSpeed and lean offload allocate on the fullest rank under each ZeRO stage, and when."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from deepspeed.runtime.engine import MEMORY_OPT_ALLREDUCE_SIZE

from dstrainer.zero.config.read import lookup
from dstrainer.zero.config.resolve import Settings
from dstrainer.zero.patches import grad_norm
from dstrainer.zero.patches.host_gradients import STAGING_PARTS

HOST, DEVICE = "host", "device"
# Bytes by place and part, held at one moment.
Held = Counter[tuple[str, str]]
FP32 = 4
# DeepSpeed widens each gradient to fp64 to take its norm.
_FP64 = 8


def held(place: str, **parts: int) -> Held:
    return Counter({(place, part): size for part, size in parts.items()})


@dataclass(frozen=True)
class Stretch:
    """A forward and backward pass up to its next finished gradient. Its last stretch finishes none."""

    peak_bytes: int
    # Without that gradient.
    end_bytes: int
    gradient_numel: int
    offloaded_bytes: int = 0
    # What torch adds to those, by rounding each pinned block up to a power of two.
    rounding_bytes: int = 0


@dataclass
class Footprint:
    """Stage 0, and what the stages share. Sizes are in elements, and `largest_module` counts a module's own."""

    settings: Settings
    ranks: int
    on_cpu: bool
    trained: Sequence[int]
    frozen: Sequence[int]
    largest_module: int

    def __post_init__(self) -> None:
        config = self.settings.deepspeed
        self.zero = self.settings.parsed_zero_block()
        self.width = self.settings.dtype.itemsize
        self.summed_width = FP32 if lookup(config, "data_types.grad_accum_dtype") == "fp32" else self.width
        self.offloaded = self.settings.offloads("optimizer")
        self.is_lean = self.settings.is_lean
        # A lone lean rank takes each gradient as autograd makes it.
        self.reduces = self.ranks > 1 or not self.is_lean
        self.optimizer_place = HOST if self.offloaded else DEVICE
        self.total, self.largest = sum(self.trained), max(self.trained)
        self.shard = math.ceil(self.total / self.ranks) if self.settings.stage else self.total
        self.bucket = self.zero.reduce_bucket_size
        # What a 16-bit tensor's fp32 twin takes; in fp32 a tensor is its own.
        self.twin_width = FP32 if self.width < FP32 else 0
        self.weights = self.width * (self.total + sum(self.frozen))

    def fragment(self, numel: int) -> int:
        """The most that one rank updates of a parameter."""
        return min(numel, self.shard)

    def resident(self) -> Held:
        """From the first step on."""
        return held(DEVICE, weights=self.weights, masters=self.twin_width * self.total)

    def start_up(self) -> Iterator[Held]:
        """All that is held at each high point before the optimizer has its state."""
        yield held(HOST, weights=self.weights)

    def passes(self, stretches: Sequence[Stretch]) -> Iterator[Held]:
        """What is added to `resident` at each high point of a forward and backward pass."""
        arrived, waiting = 0, list[int]()
        for stretch in stretches:
            numel = stretch.gradient_numel
            saved = held(HOST, activations=stretch.offloaded_bytes, pinning=stretch.rounding_bytes)
            kept = saved + self._kept(arrived, waiting)
            yield kept + held(DEVICE, activations=stretch.peak_bytes)
            kept += held(DEVICE, activations=stretch.end_bytes, temporaries=self.width * numel)
            if waiting and (not numel or sum(waiting) + numel > self.bucket):
                yield kept + self._reducing(waiting)
                waiting = []
            if numel:
                arrived += numel
                waiting.append(numel)
                copy = held(DEVICE, temporaries=self.width * numel * self._copies_gradient(numel))
                yield saved + self._kept(arrived, waiting) + held(DEVICE, activations=stretch.end_bytes) + copy

    def update(self, scratch: Held) -> Iterator[Held]:
        """The same for the step, in which the optimizer itself takes `scratch`."""
        gradients = held(DEVICE, gradients=self.width * self.total)
        yield gradients + held(DEVICE, buckets=self.width * min(self.total, MEMORY_OPT_ALLREDUCE_SIZE + self.largest))
        yield gradients + held(DEVICE, temporaries=self.twin_width * self.total) + scratch

    def _kept(self, arrived: int, waiting: list[int]) -> Held:
        """When so many gradient elements are finished, of which some wait to be reduced."""
        return held(DEVICE, gradients=self.width * (self.total if self.settings.accumulation > 1 else arrived))

    def _reducing(self, waiting: list[int]) -> Held:
        return Counter()

    def _copies_gradient(self, numel: int) -> bool:
        return False

    def _offloading_bytes(self, waiting: list[int]) -> int:
        """Unless the run is lean, a gradient's norm is taken, and then it is widened on its way to the host."""
        if self.is_lean or not self.offloaded:
            return 0
        numel = self.fragment(max(waiting))
        return max(_FP64 * min(numel, grad_norm.window_size(on_cpu=self.on_cpu)), self.twin_width * numel)

    def _lean_state(self) -> Held:
        stages = not self.on_cpu and self.settings.accumulation > 1
        staging = 2 * self.width * math.ceil(self.shard / STAGING_PARTS) * stages
        return held(HOST, masters=FP32 * self.shard, gradients=self.width * self.shard, buckets=staging)

    def _downloading(self, waiting: list[int]) -> Held:
        """The gradients that a lone rank keeps on its device until their copies have ended."""
        return held(DEVICE, temporaries=0 if self.on_cpu else self.width * sum(waiting))

    def _touched(self, allocated: int, written: int) -> int:
        """The host counts a page once it is written."""
        return min(allocated, written) if self.on_cpu else allocated

    def _bucket_bytes(self) -> int:
        filled = sum(numel for numel in self.trained if numel <= self.bucket)
        return self.width * self._touched(self.bucket, filled) * self.reduces


class _ShardedOptimizer(Footprint):
    """Stages 1 and 2."""

    def resident(self) -> Held:
        shard, width = self.shard, self.width
        if not self.offloaded:
            return held(DEVICE, weights=self.weights, masters=FP32 * shard)
        if self.is_lean:
            return held(DEVICE, weights=self.weights) + self._lean_state()
        gradients = (width + FP32 + width * self.settings.accumulates_in_own_dtype) * shard
        return held(DEVICE, weights=self.weights, buckets=width * self.largest) + held(
            HOST, masters=FP32 * shard, gradients=gradients, buckets=width * self.largest
        )

    def start_up(self) -> Iterator[Held]:
        # The weights are in host memory as they load, and again while they are laid end to end.
        yield from super().start_up()
        weights = held(DEVICE, weights=self.weights)
        yield weights + held(DEVICE, temporaries=self.width * self.largest)

    def update(self, scratch: Held) -> Iterator[Held]:
        if self.offloaded:
            yield scratch
        else:
            summed = held(DEVICE, gradients=self.summed_width * self.shard)
            yield summed + held(DEVICE, temporaries=_FP64 * self.fragment(self.largest))
            if self.summed_width == self.width:
                yield summed + held(DEVICE, temporaries=(self.width + self.twin_width) * self.shard)
            yield held(DEVICE, gradients=FP32 * self.shard) + scratch
        if self.on_cpu and self.ranks > 1:
            # gloo gathers into a buffer of its own.
            yield held(DEVICE, temporaries=self.width * self.total)

    def _kept(self, arrived: int, waiting: list[int]) -> Held:
        if not self.reduces:
            return self._downloading(waiting)
        again = self.settings.accumulation > 1
        if self.summed_width > self.width:
            gradients = self.summed_width * self.shard
        elif self.offloaded:
            gradients = 0
        else:
            gradients = self.width * (self._touched(self.shard, arrived) + self.shard * again)
        if self.settings.stage == 1:
            gradients += self.width * (self.total if again else arrived)
        buckets = self._bucket_bytes() * (2 if self.zero.overlap_comm else 1)
        oversized = self.width * sum(numel for numel in waiting if numel > self.bucket)
        return held(DEVICE, gradients=gradients, buckets=buckets, temporaries=oversized)

    def _reducing(self, waiting: list[int]) -> Held:
        joined = self.width * sum(waiting) if self.ranks > 1 else 0
        return held(DEVICE, temporaries=max(joined, self._offloading_bytes(waiting)))

    def _copies_gradient(self, numel: int) -> bool:
        return self.offloaded and self.reduces and numel > self.bucket


class _ShardedWeights(Footprint):
    """Stage 3."""

    def fragment(self, numel: int) -> int:
        return math.ceil(numel / self.ranks)

    def _sub_groups(self) -> list[int]:
        groups = [0]
        for numel in self.trained:
            if groups[-1] >= self.zero.sub_group_size:
                groups.append(0)
            groups[-1] += self.fragment(numel)
        return groups

    def _weights(self) -> Held:
        shards = self.shard + sum(self.fragment(numel) for numel in self.frozen)
        return held(HOST if self.settings.offloads("param") else DEVICE, weights=self.width * shards)

    def resident(self) -> Held:
        common = self._weights() + held(DEVICE, buckets=self._bucket_bytes())
        if not self.offloaded:
            return common + held(DEVICE, masters=self.twin_width * self.shard, gradients=self.summed_width * self.shard)
        if self.is_lean:
            return common + self._lean_state()
        return common + held(HOST, masters=FP32 * self.shard, gradients=(self.summed_width + FP32) * self.shard)

    def start_up(self) -> Iterator[Held]:
        # The stored weights are mapped whole while they are dealt out.
        yield self._weights() + held(HOST, temporaries=self.weights)

    def update(self, scratch: Held) -> Iterator[Held]:
        if self.settings.config.precision == "fp16" and not self.is_lean:
            # isinf takes the absolute values, and then a mask.
            yield held(self.optimizer_place, temporaries=(self.summed_width + 1) * self.shard)
        if self.offloaded:
            yield scratch
            return
        group = max(self._sub_groups())
        yield held(DEVICE, temporaries=_FP64 * self.fragment(self.largest))
        yield held(DEVICE, temporaries=(FP32 + self.summed_width % FP32) * group)
        yield held(DEVICE, temporaries=FP32 * group) + scratch

    def _kept(self, arrived: int, waiting: list[int]) -> Held:
        gathered = held(DEVICE, buckets=self.width * self._gathered)
        if not self.reduces:
            return gathered + self._downloading(waiting)
        return gathered + held(DEVICE, temporaries=self.width * sum(numel for numel in waiting if numel > self.bucket))

    def __post_init__(self) -> None:
        super().__post_init__()
        zero, every = self.zero, [*self.trained, *self.frozen]
        persistent = sum(numel for numel in every if numel <= zero.param_persistence_threshold)
        # Each module prefetches a bucket more, so gathering runs ahead until it meets the limit.
        prefetched = zero.max_live_parameters if zero.prefetch_bucket_size else 0
        # Parameters that the backward pass comes back to within the reuse distance stay, and count against that limit.
        ahead = max(prefetched, zero.max_reuse_distance // 2)
        # A lone rank computes with its shards where they lie.
        in_place = self.ranks == 1 and (self.on_cpu or not self.settings.offloads("param"))
        self._gathered = 0 if in_place else min(sum(every), persistent + self.largest_module + ahead)

    def _reducing(self, waiting: list[int]) -> Held:
        if not self.reduces:
            return Counter()
        # One copy to interleave several gradients, and one that gloo reduces in.
        copies = (len(waiting) > 1) + self.on_cpu
        offloading = self._offloading_bytes(waiting)
        joined = self.width * sum(waiting)
        return held(DEVICE, temporaries=max(copies * joined, (len(waiting) > 1) * joined + offloading))


def footprint_class(stage: int) -> type[Footprint]:
    return {0: Footprint, 3: _ShardedWeights}.get(stage, _ShardedOptimizer)
