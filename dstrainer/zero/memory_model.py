"""What DeepSpeed and lean offload allocate on the fullest rank under each ZeRO stage, and when."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from deepspeed.runtime.engine import MEMORY_OPT_ALLREDUCE_SIZE

from dstrainer.update.windows import window_length_for
from dstrainer.zero.config.read import lookup
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.patches import grad_norm
from dstrainer.zero.patches.host_gradients import STAGING_PARTS

HOST = "host"
DEVICE = "device"
# The bytes that are held at one moment, by place and part, such as (HOST, "masters").
Held = Counter[tuple[str, str]]
# Bytes per element.
FP32 = 4
# DeepSpeed widens each gradient to fp64 to take its norm.
_FP64 = 8


def held(place: str, **parts: int) -> Held:
    """The bytes of the named parts, all in one place."""
    return Counter({(place, part): size for part, size in parts.items()})


def lean_master_width(settings: Settings, *, on_cpu: bool) -> int:
    """The bytes of a master that lean offload stores beside its weight, in host memory or on disk."""
    width = settings.dtype.itemsize
    if settings.split_obstacle is None:
        return FP32 - width
    is_own_master = width == FP32 and (on_cpu or settings.offloads("param"))
    return 0 if settings.spill_dir and is_own_master else FP32


@dataclass(frozen=True)
class Stretch:
    """A span of a forward and backward pass that ends with a finished gradient. A pass's last one has none."""

    # The activations on the device at their peak.
    peak_bytes: int
    # The same at the end, without that gradient.
    end_bytes: int
    gradient_numel: int
    # The activations in host memory.
    offloaded_bytes: int = 0
    # What torch adds to those, by rounding each pinned block up to a power of two.
    rounding_bytes: int = 0


@dataclass
class Footprint:
    """The memory of stage 0, and what all stages share.

    `trained` and `frozen` have each parameter's element count. `largest_module` is the most elements that one module
    has in parameters of its own. A width is a number of bytes per element.
    """

    settings: Settings
    ranks: int
    on_cpu: bool
    trained: Sequence[int]
    frozen: Sequence[int]
    largest_module: int
    # Of the frozen weights that are quantized, which `frozen` leaves out.
    quantized_bytes: int = 0

    def __post_init__(self) -> None:
        config = self.settings.deepspeed
        self.zero = self.settings.parsed_zero_block()
        self.width = self.settings.dtype.itemsize
        # That of the accumulated gradient.
        self.summed_width = FP32 if lookup(config, "data_types.grad_accum_dtype") == "fp32" else self.width
        self.offloaded = self.settings.offloads("optimizer")
        self.is_lean = self.settings.is_lean
        self.accumulates = self.settings.accumulation > 1
        # A single lean rank takes each gradient as autograd makes it.
        self.reduces = self.ranks > 1 or not self.is_lean
        self.optimizer_place = HOST if self.offloaded else DEVICE
        self.total = sum(self.trained)
        self.largest = max(self.trained)
        self.shard = math.ceil(self.total / self.ranks) if self.settings.stage else self.total
        self.bucket = self.zero.reduce_bucket_size
        # What a 16-bit tensor's fp32 copy takes. In fp32 there is no copy.
        self.twin_width = FP32 if self.width < FP32 else 0
        self.weights = self.width * (self.total + sum(self.frozen)) + self.quantized_bytes
        self.update_options = self.settings.update_options(self.ranks)
        self.master_width = lean_master_width(self.settings, on_cpu=self.on_cpu)
        weights_on_host = self.on_cpu or self.settings.offloads("param")
        # Whether the update fetches the masters' upper halves from the device.
        self.downloads_weights = self.update_options.splits_masters and not weights_on_host
        # The elements that a lean update works on at once.
        self.window = min(self.shard, window_length_for(self.shard, are_on_host=weights_on_host))

    def fragment(self, numel: int) -> int:
        """The most that one rank updates of a parameter."""
        return min(numel, self.shard)

    def resident(self) -> Held:
        """What is held all the time from the first step on."""
        return held(DEVICE, weights=self.weights, masters=self.twin_width * self.total)

    def start_up(self) -> Iterator[Held]:
        """All that is held at each high point before the optimizer has its state."""
        yield held(HOST, weights=self.weights)

    def passes(self, stretches: Sequence[Stretch]) -> Iterator[Held]:
        """What is added to `resident` at each high point of a forward and backward pass."""
        # The gradient elements that are finished, and the sizes of the gradients that wait in the bucket.
        arrived = 0
        waiting: list[int] = []
        for stretch in stretches:
            numel = stretch.gradient_numel
            on_host = held(HOST, activations=stretch.offloaded_bytes, pinning=stretch.rounding_bytes)
            kept = on_host + self._gradient_memory(arrived, waiting)
            yield kept + held(DEVICE, activations=stretch.peak_bytes)
            kept += held(DEVICE, activations=stretch.end_bytes, temporaries=self.width * numel)
            # The bucket is reduced at the end of the pass, or when the next gradient does not fit.
            if waiting and (not numel or sum(waiting) + numel > self.bucket):
                yield kept + self._reduction_memory(waiting)
                waiting = []
            if numel:
                arrived += numel
                waiting.append(numel)
                copy_bytes = self.width * numel if self._copies_gradient(numel) else 0
                on_device = held(DEVICE, activations=stretch.end_bytes, temporaries=copy_bytes)
                yield on_host + self._gradient_memory(arrived, waiting) + on_device

    def update(self, scratch: Held) -> Iterator[Held]:
        """What is added to `resident` at each high point of the update. The optimizer itself takes `scratch`."""
        gradients = held(DEVICE, gradients=self.width * self.total)
        yield gradients + held(DEVICE, buckets=self.width * min(self.total, MEMORY_OPT_ALLREDUCE_SIZE + self.largest))
        yield gradients + held(DEVICE, temporaries=self.twin_width * self.total) + scratch

    def _gradient_memory(self, arrived: int, waiting: list[int]) -> Held:
        """What a pass holds once `arrived` gradient elements are finished, of which some wait to be reduced."""
        numel = self.total if self.accumulates else arrived
        return held(DEVICE, gradients=self.width * numel)

    def _reduction_memory(self, waiting: list[int]) -> Held:
        """The temporaries for reducing a bucket of these gradients."""
        return Counter()

    def _copies_gradient(self, numel: int) -> bool:
        """Whether DeepSpeed clones a gradient of this size as it arrives."""
        return False

    def _offloading_bytes(self, waiting: list[int]) -> int:
        """The temporary of offload that is not lean, which takes a gradient's norm and then widens it for the host."""
        if self.is_lean or not self.offloaded:
            return 0
        numel = self.fragment(max(waiting))
        norm_bytes = _FP64 * min(numel, grad_norm.window_size(on_cpu=self.on_cpu))
        return max(norm_bytes, self.twin_width * numel)

    def _lean_state(self) -> Held:
        """Lean offload's masters, wherever they are kept, its gradient buffer and its staging buffers."""
        staging = 0
        if self.accumulates and not self.on_cpu:
            staging += 2 * self.width * math.ceil(self.shard / STAGING_PARTS)
        if self.downloads_weights:
            staging += 2 * self.width * self.window
        return held(HOST, masters=self.master_width * self.shard, gradients=self.width * self.shard, buckets=staging)

    def _downloading(self, waiting: list[int]) -> Held:
        """The gradients that a single rank keeps on its device until their copies have ended."""
        return held(DEVICE, temporaries=0 if self.on_cpu else self.width * sum(waiting))

    def _touched(self, allocated: int, written: int) -> int:
        """How much of a buffer counts: all of it on a device, and on the host only the pages that were written."""
        return min(allocated, written) if self.on_cpu else allocated

    def _bucket_bytes(self) -> int:
        if not self.reduces:
            return 0
        filled = sum(numel for numel in self.trained if numel <= self.bucket)
        return self.width * self._touched(self.bucket, filled)

    def _oversized_bytes(self, waiting: list[int]) -> int:
        """The size of the gradients that do not fit the bucket, and wait outside it."""
        return self.width * sum(numel for numel in waiting if numel > self.bucket)


class _Stage1And2Footprint(Footprint):
    """Stages 1 and 2."""

    def resident(self) -> Held:
        shard = self.shard
        width = self.width
        if not self.offloaded:
            return held(DEVICE, weights=self.weights, masters=FP32 * shard)
        if self.is_lean:
            return held(DEVICE, weights=self.weights) + self._lean_state()
        gradients = (width + FP32) * shard
        if self.settings.accumulates_in_own_dtype:
            gradients += width * shard
        on_device = held(DEVICE, weights=self.weights, buckets=width * self.largest)
        on_host = held(HOST, masters=FP32 * shard, gradients=gradients, buckets=width * self.largest)
        return on_device + on_host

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

    def _gradient_memory(self, arrived: int, waiting: list[int]) -> Held:
        if not self.reduces:
            return self._downloading(waiting)
        if self.summed_width > self.width:
            gradients = self.summed_width * self.shard
        elif self.offloaded:
            gradients = 0
        else:
            gradients = self.width * self._touched(self.shard, arrived)
            if self.accumulates:
                gradients += self.width * self.shard
        if self.settings.stage == 1:
            gradients += self.width * (self.total if self.accumulates else arrived)
        buckets = self._bucket_bytes() * (2 if self.zero.overlap_comm else 1)
        return held(DEVICE, gradients=gradients, buckets=buckets, temporaries=self._oversized_bytes(waiting))

    def _reduction_memory(self, waiting: list[int]) -> Held:
        joined = self.width * sum(waiting) if self.ranks > 1 else 0
        return held(DEVICE, temporaries=max(joined, self._offloading_bytes(waiting)))

    def _copies_gradient(self, numel: int) -> bool:
        return self.offloaded and self.reduces and numel > self.bucket


class _Stage3Footprint(Footprint):
    """Stage 3."""

    def __post_init__(self) -> None:
        super().__post_init__()
        zero = self.zero
        numels = [*self.trained, *self.frozen]
        persistent = sum(numel for numel in numels if numel <= zero.param_persistence_threshold)
        # Each module prefetches a bucket more, so gathering runs ahead until it meets the limit.
        prefetched = zero.max_live_parameters if zero.prefetch_bucket_size else 0
        # Parameters that the backward pass comes back to within the reuse distance stay, and count against that limit.
        ahead = max(prefetched, zero.max_reuse_distance // 2)
        # A single rank computes with its shards where they lie.
        in_place = self.ranks == 1 and (self.on_cpu or not self.settings.offloads("param"))
        # The most elements that are gathered at once.
        self._gathered = 0 if in_place else min(self.weights // self.width, persistent + self.largest_module + ahead)

    def fragment(self, numel: int) -> int:
        return math.ceil(numel / self.ranks)

    def _sub_groups(self) -> list[int]:
        """This rank's element count in each of the sub-groups that DeepSpeed updates one after the other."""
        groups = [0]
        for numel in self.trained:
            if groups[-1] >= self.zero.sub_group_size:
                groups.append(0)
            groups[-1] += self.fragment(numel)
        return groups

    def _weights(self) -> Held:
        shards = self.shard + sum(self.fragment(numel) for numel in self.frozen)
        weights = self.width * shards + math.ceil(self.quantized_bytes / self.ranks)
        return held(HOST if self.settings.offloads("param") else DEVICE, weights=weights)

    def resident(self) -> Held:
        common = self._weights() + held(DEVICE, buckets=self._bucket_bytes())
        if not self.offloaded:
            return common + held(DEVICE, masters=self.twin_width * self.shard, gradients=self.summed_width * self.shard)
        if self.is_lean:
            return common + self._lean_state()
        return common + held(HOST, masters=FP32 * self.shard, gradients=(self.summed_width + FP32) * self.shard)

    def start_up(self) -> Iterator[Held]:
        # The stored weights are mapped whole while they are partitioned.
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
        # A sub-group's gradients in fp32, and beside them the flat 16-bit ones from which they are made.
        narrow_width = self.summed_width if self.summed_width < FP32 else 0
        yield held(DEVICE, temporaries=(FP32 + narrow_width) * group)
        yield held(DEVICE, temporaries=FP32 * group) + scratch

    def _gradient_memory(self, arrived: int, waiting: list[int]) -> Held:
        gathered = held(DEVICE, buckets=self.width * self._gathered)
        if not self.reduces:
            return gathered + self._downloading(waiting)
        return gathered + held(DEVICE, temporaries=self._oversized_bytes(waiting))

    def _reduction_memory(self, waiting: list[int]) -> Held:
        if not self.reduces:
            return Counter()
        joined = self.width * sum(waiting)
        # One copy to interleave several gradients, and one that gloo reduces in.
        interleaved = joined if len(waiting) > 1 else 0
        gloo_copy = joined if self.on_cpu else 0
        return held(DEVICE, temporaries=interleaved + max(gloo_copy, self._offloading_bytes(waiting)))


def footprint_class(stage: int) -> type[Footprint]:
    """The memory model of a ZeRO stage."""
    return {0: Footprint, 3: _Stage3Footprint}.get(stage, _Stage1And2Footprint)
