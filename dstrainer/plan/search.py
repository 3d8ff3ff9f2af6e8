"""Search the presets, micro-batch sizes, activation offload and spilling for the fastest run that fits."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from dstrainer.plan.encoder_memory import TaskOptions
from dstrainer.plan.estimate import Estimate, Layout, estimate_memory
from dstrainer.plan.hardware import Hardware
from dstrainer.plan.parameter_shapes import Inventory
from dstrainer.plan.state_sizes import network_backend
from dstrainer.plan.trace_activations import Passes, Tracer
from dstrainer.utils.batch_size import accumulation_steps
from dstrainer.zero.config.read import lookup
from dstrainer.zero.config.resolve import resolve_settings
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.config.validate import ZERO

# Fastest first. On a GPU that is by what a step moves between ranks, to the host and to a disk. On the CPU offload
# moves nothing, and brings the fused kernel.
_GPU_PRESETS = ("zero2", "zero3", "zero2_offload", "zero3_offload", "zero3_offload_all")
_CPU_PRESETS = ("zero2_offload", "zero3_offload", "zero3_offload_all", "zero2", "zero3")
_DISK_PRESET = "zero3_nvme"
# With --offload_dir, the last resort: for weights that the device cannot hold.
_ALL_OFFLOADED = "zero3_offload_all"
# A trace builds a real batch, and beyond this a larger one gains little.
_MAX_MICRO_BATCH = 16


class Candidate(NamedTuple):
    settings: Settings
    estimate: Estimate
    # The options of the task that it changes.
    task_options: TaskOptions = MappingProxyType({})


@dataclass
class Search:
    """Varies only what leaves the run's samples, precision and global batch as they are."""

    # The run's own.
    settings: Settings
    inventory: Inventory
    layout: Layout
    hardware: Hardware
    # None if the task cannot be traced.
    tracer: Tracer | None
    is_shardable: bool

    def evaluate(self, settings: Settings) -> Candidate:
        passes: Passes = []
        if self.tracer:
            trace = self.tracer.guess(settings.micro_batch_size)
            passes = trace.offloaded if settings.config.offload_activations else trace.kept
        return Candidate(settings, estimate_memory(settings, self.inventory, self.layout, passes))

    def compare_presets(self) -> dict[str, Estimate]:
        """The run with nothing but its preset changed, fastest first."""
        estimates = {}
        for base in self._bases():
            if base.config.deepspeed not in estimates:
                estimates[base.config.deepspeed] = self.evaluate(base).estimate
        return estimates

    def choose(self, own: Candidate, *, may_grow: bool) -> Candidate | None:
        """The fastest candidate that fits, which is `own` unless another is better."""
        best = self.fastest(may_grow=may_grow)
        if self.hardware.fits(own.estimate) and (best is None or _is_as_good(own, best)):
            return own
        return best

    def fastest(self, *, may_grow: bool) -> Candidate | None:
        """The fastest candidate among the presets that fits."""
        sizes = self._micro_batch_sizes(may_grow=may_grow)
        best = self._fastest(sizes)
        # A size between two traced ones was judged by a guess.
        while best and self.tracer and best.settings.micro_batch_size not in self.tracer.traces:
            self.tracer.trace(best.settings.micro_batch_size)
            best = self._fastest(sizes)
        return best

    def _bases(self) -> list[Settings]:
        """The run under each preset that it can use, fastest first. Those with a disk spill all state."""
        in_memory: dict[str, Any] = {"offload_dir": None, "host_state_budget": None}
        networks = {parameter.network for parameter in self.inventory.trained}
        if any(network_backend(self.settings, name).needs_whole_tensors for name in networks):
            return [self._varied(self.settings, deepspeed="zero0", **in_memory)]
        names = _CPU_PRESETS if self.layout.on_cpu else _GPU_PRESETS
        bases = [self._varied(self.settings, deepspeed=name, **in_memory) for name in names]
        config = self.settings.config
        if config.lean_offload:
            # The folder may have come from a DeepSpeed file's nvme_path.
            folder = config.offload_dir or lookup(self.settings.deepspeed, f"{ZERO}.offload_optimizer.nvme_path")
            for name, directory in ((_DISK_PRESET, folder), (_ALL_OFFLOADED, folder or config.output_dir)):
                bases.append(self._varied(self.settings, deepspeed=name, offload_dir=directory, host_state_budget=None))
        return [base for base in bases if base.stage < 3 or self.is_shardable]

    def _varied(self, settings: Settings, **changes: Any) -> Settings:
        return resolve_settings(replace(settings.config, **changes), self.layout.ranks, fast_precisions=())

    def _micro_batch_sizes(self, *, may_grow: bool) -> list[int]:
        """Those worth trying, largest first. This traces the two at the ends."""
        own = self.settings.micro_batch_size
        if self.tracer is None:
            return [own]
        limit = own
        if may_grow and self.hardware.device_memory:
            limit = max(own, _MAX_MICRO_BATCH)
        share = math.ceil(self.settings.global_batch_size / self.layout.ranks)
        sizes = {own}
        for power in range(limit.bit_length()):
            # The smallest size that needs no more micro-batches.
            sizes.add(math.ceil(share / accumulation_steps(share, 1 << power, 1)))
        try:
            self.tracer.trace(min(sizes))
            self.tracer.trace(max(sizes))
        except Exception:
            # As batch norm refuses a single sample.
            return [own]
        return sorted(sizes, reverse=True)

    def _fastest(self, sizes: list[int]) -> Candidate | None:
        for base in self._bases():
            variants = self._variants(base, sizes)
            # The last needs the least of the device.
            if not self.hardware.fits_device(self.evaluate(self._varied(base, **variants[-1])).estimate):
                continue
            for variant in variants:
                candidate = self.evaluate(self._varied(base, **variant))
                if self.hardware.fits(candidate.estimate):
                    return self._with_largest_budget(candidate)
        return None

    def _variants(self, base: Settings, sizes: list[int]) -> list[dict[str, Any]]:
        """The micro-batch sizes with and without activation offload, fastest first."""
        offloading = [base.config.offload_activations]
        if self.tracer and self.hardware.device_memory and self.tracer.guess(sizes[0]).can_offload:
            offloading = [False, True]
        pairs = [(size, offloads) for size in sizes for offloads in offloading]
        # An offloaded gradient crosses the bus with each micro-batch, which costs more than the activations do. But
        # beside a disk, these would take memory from the state.
        if not base.offloads("optimizer") or base.spill_dir:
            pairs.sort(key=lambda pair: pair[1])
        return [{"micro_batch_size": size, "offload_activations": offloads} for size, offloads in pairs]

    def _with_largest_budget(self, spilling_all: Candidate) -> Candidate:
        """The same run, with as much of its state in memory as fits."""
        spilled = spilling_all.estimate.node_spill.total
        if not spilled or self.hardware.host_memory is None:
            return spilling_all

        def with_budget(size: int) -> Candidate:
            return self.evaluate(self._varied(spilling_all.settings, host_state_budget=f"{size / 1e9:g}GB"))

        # A round figure, within a hundredth of the memory.
        unit = 10 ** max(6, int(math.log10(self.hardware.host_memory)) - 2)
        budgets = range(unit, min(spilled + unit, self.hardware.host_memory), unit)
        fitting = bisect_left(budgets, True, key=lambda size: not self.hardware.fits(with_budget(size).estimate))
        return with_budget(budgets[fitting - 1]) if fitting else spilling_all


def _is_as_good(own: Candidate, best: Candidate) -> bool:
    """Whether the run does what `best` does already, perhaps through a DeepSpeed file of its own."""
    same_traits = _traits(own.settings) == _traits(best.settings)
    return same_traits and own.estimate.node_spill.total <= best.estimate.node_spill.total


def _traits(settings: Settings) -> tuple[object, ...]:
    offloads = (settings.offloads("optimizer"), settings.offloads("param"), settings.config.offload_activations)
    return settings.stage, settings.accumulation, offloads
