"""Add up what a run holds in memory: DeepSpeed's buffers, our own state, and the activations."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dstrainer.plan.parameter_shapes import Inventory, ParameterShape
from dstrainer.plan.spilling import Spill, spill_of
from dstrainer.plan.state_sizes import ema_bytes, moment_bytes, network_backend, scale_bytes
from dstrainer.update.backends import TorchBackend
from dstrainer.update.ema import BUNDLE
from dstrainer.update.streaming import DISK_BUFFERS
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.memory_model import DEVICE, FP32, HOST, Footprint, Held, Stretch, footprint_class, held
from dstrainer.zero.patches import lean_offload

# glibc serves smaller allocations from its heap, and may keep them once they are freed.
_HEAP_BLOCK_LIMIT = 32 << 20

# Each high point of a run: its phase, and all that the fullest rank holds then.
Timeline = list[tuple[str, Held]]


@dataclass(frozen=True)
class Layout:
    ranks: int
    ranks_per_node: int
    # Then the host is the device, and all is counted as the host's.
    on_cpu: bool
    # What a rank's process holds before it has any weights.
    process_bytes: int
    # Of one device; None if it is not known.
    device_bytes: int | None = None


@dataclass(frozen=True)
class Estimate:
    # By place, for the fullest rank.
    peaks: dict[str, int]
    peak_phases: dict[str, str]
    # Each part at its own largest, so they add up to more than the peak.
    parts: Held
    # On the node of rank 0, which is the fullest.
    node_host_bytes: int
    # What that node keeps on disk.
    node_spill: Spill


def estimate_memory(
    settings: Settings, inventory: Inventory, layout: Layout, passes: Sequence[Sequence[Stretch]] = ()
) -> Estimate:
    """Estimate a run's peak memory. Without traced `passes`, gradients come one by one and there are no activations."""
    settings = copy.deepcopy(settings)
    settings.fit_to_model(inventory.size, layout.ranks, _free_beside_shards(settings, inventory, layout))
    zero = footprint_class(settings.stage)(
        settings,
        layout.ranks,
        layout.on_cpu,
        inventory.numels(trained=True),
        inventory.numels(trained=False),
        inventory.largest_module,
        inventory.quantized_bytes,
    )
    spill = _fullest_spill(zero, inventory)
    timeline = _timeline(zero, inventory, layout, spill, passes or [_pass_without_activations(settings, inventory)])

    peaks: dict[str, int] = {}
    peak_phases: dict[str, str] = {}
    for place in (HOST, DEVICE):
        peaks[place], peak_phases[place] = max((_total(parts, place), phase) for phase, parts in timeline)

    largest_parts: Held = Counter()
    for _, parts in timeline:
        # The union of two counters has the larger of each count.
        largest_parts |= parts

    rank_0_ema = max(0, _rank_0_ema_bytes(settings, inventory) - spill.ema)
    node_peak = max(_node_host_bytes(settings, layout, phase, parts, rank_0_ema) for phase, parts in timeline)
    return Estimate(peaks, peak_phases, largest_parts, node_peak, spill.on_node(settings, layout.ranks_per_node))


def _timeline(
    zero: Footprint, inventory: Inventory, layout: Layout, spill: Spill, passes: Sequence[Sequence[Stretch]]
) -> Timeline:
    process = held(HOST, process=layout.process_bytes)
    on_disk = held(HOST, masters=spill.masters, moments=spill.moments, ema=spill.ema)
    resident = process + _resident(zero, inventory) - on_disk
    resident += held(HOST, disk_buffers=_disk_buffer_bytes(zero, inventory, spill))
    scratch_bytes = max(_scratch_bytes(zero, parameter) for parameter in inventory.trained)
    scratch = held(zero.optimizer_place, temporaries=scratch_bytes) | held(HOST, temporaries=_ema_scratch_bytes(zero))
    if zero.update_options.overlaps:
        # The update is then at work during the passes.
        resident += scratch
        scratch = Counter()

    timeline = [("start-up", process + parts) for parts in zero.start_up()]
    # A quantized layer computes with a plain copy of its weight.
    largest_quantized = max((parameter.numel for parameter in inventory.quantized), default=0)
    dequantized = held(DEVICE, temporaries=zero.width * largest_quantized)
    for stretches in passes:
        timeline += [("passes", resident + dequantized + parts) for parts in zero.passes(stretches)]
    if inventory.encoders.working:
        encoding = held(DEVICE, encoding=inventory.encoders.working)
        timeline += [("encoding", resident + encoding + parts) for parts in zero.passes([Stretch(0, 0, 0)])]
    timeline += [("update", resident + parts) for parts in zero.update(scratch)]
    if layout.on_cpu:
        return [(phase, _all_on_host(parts)) for phase, parts in timeline]
    return timeline


def _pass_without_activations(settings: Settings, inventory: Inventory) -> list[Stretch]:
    width = settings.dtype.itemsize
    stretches = [Stretch(width * parameter.numel, 0, parameter.numel) for parameter in reversed(inventory.trained)]
    return [*stretches, Stretch(0, 0, 0)]


def _resident(zero: Footprint, inventory: Inventory) -> Held:
    """What the fullest rank holds from the first step on."""
    moments = [moment_bytes(zero.settings, parameter) for parameter in inventory.trained]
    return (
        zero.resident()
        + held(zero.optimizer_place, moments=_fullest_share(zero, moments))
        + held(HOST, ema=_fullest_ema_bytes(zero, inventory), temporaries=_heap_bytes(zero))
        + held(DEVICE, weights=inventory.buffer_bytes, other=inventory.other_device_bytes)
        + held(DEVICE, activations=inventory.encoders.per_sample * zero.settings.micro_batch_size)
        + held(HOST, other=inventory.encoders.offloaded)
    )


def _fullest_spill(zero: Footprint, inventory: Inventory) -> Spill:
    settings = zero.settings
    if settings.spill_dir is None:
        return Spill()
    moments = [moment_bytes(settings, each) - scale_bytes(settings, each) for each in inventory.trained]
    ema = _rank_0_ema_bytes(settings, inventory) or _fullest_ema_bytes(zero, inventory)
    return spill_of(settings, zero.master_width * zero.shard, _fullest_share(zero, moments), ema)


def _disk_buffer_bytes(zero: Footprint, inventory: Inventory, spill: Spill) -> int:
    """The rings that state on disk streams through. The update and the EMA take turns with the same buffers."""
    master_width = zero.master_width if spill.masters else 0
    moment_width = 0
    if spill.moments:
        largest = max(inventory.trained, key=lambda parameter: parameter.numel)
        moment_width = moment_bytes(zero.settings, largest) // largest.numel
    for_update = zero.window * (master_width + moment_width)
    for_ema = 0
    if spill.ema:
        for_ema = min(BUNDLE, zero.shard) * (master_width + FP32)
    return DISK_BUFFERS * max(for_update, for_ema)


def _ema_scratch_bytes(zero: Footprint) -> int:
    """The EMA joins one bundle of split masters while it holds the last, and may download their weights."""
    if not zero.settings.config.has_ema or not zero.update_options.splits_masters:
        return 0
    downloaded_width = zero.width if zero.downloads_weights else 0
    return 2 * (FP32 + downloaded_width) * min(BUNDLE, zero.shard)


def _rank_0_ema_bytes(settings: Settings, inventory: Inventory) -> int:
    """The size of the EMA weights if rank 0 keeps them whole, and otherwise 0."""
    if settings.config.ema.placement != "rank0":
        return 0
    return sum(ema_bytes(settings, parameter) for parameter in inventory.trained)


def _fullest_ema_bytes(zero: Footprint, inventory: Inventory) -> int:
    on_rank_0 = _rank_0_ema_bytes(zero.settings, inventory)
    if not on_rank_0:
        return _fullest_share(zero, [ema_bytes(zero.settings, parameter) for parameter in inventory.trained])
    receive_buffer = FP32 * BUNDLE if zero.ranks > 1 else 0
    return on_rank_0 + receive_buffer


def _heap_bytes(zero: Footprint) -> int:
    """What glibc keeps of freed gradients on the CPU: about one set of those that fit its heap."""
    settings = zero.settings
    frees_each_at_once = settings.is_lean and zero.ranks == 1
    if not zero.on_cpu or lean_offload.should_return_freed_memory(settings) or frees_each_at_once:
        return 0
    gradients = [settings.dtype.itemsize * numel for numel in zero.trained]
    return sum(size for size in gradients if size < _HEAP_BLOCK_LIMIT)


def _node_host_bytes(settings: Settings, layout: Layout, phase: str, parts: Held, rank_0_ema: int) -> int:
    """The host memory of rank 0's node when its fullest rank holds `parts`. Not every rank holds all of those."""
    if phase != "start-up":
        not_on_every_rank = rank_0_ema
        copies = 1
    elif settings.stage == 3:
        # All ranks map the same files.
        not_on_every_rank = parts[HOST, "temporaries"]
        copies = 1
    else:
        # Ranks take turns to load the model.
        not_on_every_rank = 0 if layout.on_cpu else parts[HOST, "weights"]
        copies = min(layout.ranks_per_node, settings.config.ranks_loading_at_once)
    loader_workers = settings.config.loader_workers * layout.process_bytes
    on_every_rank = _total(parts, HOST) - not_on_every_rank + loader_workers
    return copies * not_on_every_rank + layout.ranks_per_node * on_every_rank


def _free_beside_shards(settings: Settings, inventory: Inventory, layout: Layout) -> int | None:
    """The device's free memory once ZeRO-3 has loaded the weights, which is when a run chooses its gather limits."""
    if layout.device_bytes is None:
        return None
    weights = inventory.weight_bytes(settings.dtype)
    shards = 0 if settings.offloads("param") else weights // layout.ranks
    return max(0, layout.device_bytes - shards)


def _scratch_bytes(zero: Footprint, parameter: ParameterShape) -> int:
    """The temporary memory that the optimizer takes to update this rank's fragment of a parameter."""
    backend = network_backend(zero.settings, parameter.network)
    bytes_per_element = FP32 * backend.scratch_tensors(on_cpu=zero.on_cpu)
    if not zero.is_lean:
        return zero.fragment(parameter.numel) * bytes_per_element
    if isinstance(backend, TorchBackend):
        # It gets a window's gradient widened, and its split masters joined.
        bytes_per_element += zero.twin_width
        if zero.update_options.splits_masters:
            bytes_per_element += FP32
    return zero.window * bytes_per_element


def _fullest_share(zero: Footprint, sizes: Sequence[int]) -> int:
    """The largest share that a rank has of state that follows the masters, given its bytes for each parameter."""
    if zero.settings.stage == 0:
        return sum(sizes)
    if zero.settings.stage == 3:
        return math.ceil(sum(sizes) / zero.ranks)
    # Each rank has one range of the parameters laid end to end, and networks may differ in their state.
    boundaries = np.arange(zero.ranks + 1) * zero.shard
    bytes_before = np.interp(boundaries, np.cumsum([0, *zero.trained]), np.cumsum([0, *sizes]))
    return round(np.diff(bytes_before).max())


def _all_on_host(parts: Held) -> Held:
    merged: Held = Counter()
    for (_, part), size in parts.items():
        merged[HOST, part] += size
    return merged


def _total(parts: Held, place: str) -> int:
    return sum(size for (where, _), size in parts.items() if where == place)
