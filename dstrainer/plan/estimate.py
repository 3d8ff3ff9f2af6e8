"""Add up what a run holds: DeepSpeed's buffers, our own state, and the activations."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dstrainer.config import TrainConfig
from dstrainer.optim.host_adamw import MIN_8BIT_SIZE
from dstrainer.optim.moments import BLOCK
from dstrainer.plan.parameter_shapes import Inventory, Weight
from dstrainer.update.ema import BUNDLE
from dstrainer.zero.config.resolve import Settings
from dstrainer.zero.memory_model import DEVICE, FP32, HOST, Footprint, Held, Stretch, footprint_class, held
from dstrainer.zero.patches import lean_offload

# fp32 tensors of a parameter's size that an update holds at once. bitsandbytes needs them only on the CPU.
_SCRATCH_TENSORS = {"adamw": 0, "adamw8bit": 5, "came": 4}
_HEAP_BLOCK_LIMIT = 32 << 20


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
    # A checkpoint without its frozen weights, which checkpoints share.
    state_bytes: int
    frozen_bytes: int
    final_bytes: int


def estimate(
    settings: Settings, inventory: Inventory, layout: Layout, passes: Sequence[Sequence[Stretch]] = ()
) -> Estimate:
    """Without `passes`, gradients come one by one and there are no activations."""
    settings = copy.deepcopy(settings)
    settings.fit_to_model(inventory.size, layout.ranks, _free_beside_shards(settings, inventory, layout))
    config, width = settings.config, settings.dtype.itemsize
    trained = [weight for weight in inventory.weights.values() if weight.trained]
    numels, frozen = inventory.numels(trained=True), inventory.numels(trained=False)
    zero = footprint_class(settings.stage)(
        settings, layout.ranks, layout.on_cpu, numels, frozen, inventory.largest_module
    )

    moments = [_moment_bytes(config, weight) for weight in trained]
    averages = [FP32 * weight.shape.numel() * bool(config.of_network(weight.network).ema.decay) for weight in trained]
    on_rank_0 = sum(averages) if config.ema.placement == "rank0" else 0
    in_flight = FP32 * BUNDLE if on_rank_0 and layout.ranks > 1 else 0
    process = held(HOST, process=layout.process_bytes)
    resident = (
        zero.resident()
        + process
        + held(zero.optimizer_place, moments=_fullest_share(zero, moments))
        + held(HOST, ema=in_flight + (on_rank_0 or _fullest_share(zero, averages)))
        + held(DEVICE, weights=inventory.buffer_bytes, other=inventory.other_device_bytes)
    )
    if layout.on_cpu and not (lean_offload.returns_memory(settings) or (settings.is_lean and layout.ranks == 1)):
        # glibc keeps about one set of the freed gradients that fit its heap. A lone lean rank frees each at once.
        resident += held(HOST, temporaries=sum(width * numel for numel in numels if width * numel < _HEAP_BLOCK_LIMIT))
    passes = passes or [[*(Stretch(width * numel, 0, numel) for numel in reversed(numels)), Stretch(0, 0, 0)]]
    scratch = held(zero.optimizer_place, temporaries=max(_scratch_bytes(zero, weight) for weight in trained))
    timeline = [
        *(("start-up", process + each) for each in zero.start_up()),
        *(("passes", resident + each) for stretches in passes for each in zero.passes(stretches)),
        *(("update", resident + each) for each in zero.update(scratch)),
    ]
    if layout.on_cpu:
        timeline = [(phase, _in_one_memory(each)) for phase, each in timeline]

    def highest(measure: Callable[[str, Held], int]) -> tuple[int, str]:
        return max((measure(phase, each), phase) for phase, each in timeline)

    def on_node(phase: str, each: Held) -> int:
        # What not every rank holds at once: rank 0's average, files that all map, and a model that is being loaded.
        size, holders = on_rank_0, 1
        if phase == "start-up" and settings.stage == 3:
            size = each[HOST, "temporaries"]
        elif phase == "start-up":
            size = 0 if layout.on_cpu else each[HOST, "weights"]
            holders = min(layout.ranks_per_node, config.ranks_loading_at_once)
        workers = config.loader_workers * layout.process_bytes
        return holders * size + layout.ranks_per_node * (_total(each, HOST) - size + workers)

    parts: Held = Counter()
    for _, each in timeline:
        parts |= each
    host, device = highest(lambda _, each: _total(each, HOST)), highest(lambda _, each: _total(each, DEVICE))
    # A network that is only partly trained is written whole.
    exported = sum(sum(inventory.numels(trained=False, network=name)) for name in {each.network for each in trained})
    return Estimate(
        peaks={HOST: host[0], DEVICE: device[0]},
        peak_phases={HOST: host[1], DEVICE: device[1]},
        parts=parts,
        node_host_bytes=highest(on_node)[0],
        state_bytes=FP32 * sum(numels) + sum(moments) + sum(averages) + inventory.buffer_bytes,
        frozen_bytes=width * sum(frozen),
        final_bytes=FP32 * (sum(numels) + exported * (1 + any(averages))) + sum(averages),
    )


def disk_bytes(need: Estimate, config: TrainConfig, steps: int | None) -> int:
    """The most that the run's folder holds. A run of unknown length is taken to fill `checkpoint.keep`."""
    policy = config.checkpoint
    if not policy.enabled:
        return 0
    steps = min(filter(None, (steps, config.stop_at_step)), default=None)
    saves = (math.ceil(steps / policy.every) if policy.every else 1) if steps else policy.keep + 1
    if policy.every_minutes:
        saves = max(saves, policy.keep + 1)
    kept = min(saves, policy.keep or saves)
    if steps and policy.keep_every and policy.every:
        kept = min(saves, kept + steps // math.lcm(policy.every, policy.keep_every))
    # The oldest checkpoint goes only once the next one is whole, and before the final model is written.
    passing = max(need.state_bytes * (saves > kept), need.final_bytes)
    return need.frozen_bytes + (kept + policy.keep_best) * need.state_bytes + passing


def _free_beside_shards(settings: Settings, inventory: Inventory, layout: Layout) -> int | None:
    """The device's free memory once ZeRO-3 has loaded the weights, which is when a run chooses its gather limits."""
    if layout.device_bytes is None:
        return None
    weights = settings.dtype.itemsize * sum(weight.shape.numel() for weight in inventory.weights.values())
    shards = 0 if settings.offloads("param") else weights // layout.ranks
    return max(0, layout.device_bytes - shards)


def _moment_bytes(config: TrainConfig, weight: Weight) -> int:
    name, shape, numel = config.of_network(weight.network).optimizer.name, weight.shape, weight.shape.numel()
    if name == "came" and len(shape) >= 2:
        return FP32 * (numel + 2 * (shape[:-1].numel() + shape[:-2].numel() * shape[-1]))
    if name == "adamw8bit" and numel >= MIN_8BIT_SIZE:
        return 2 * (numel + FP32 * math.ceil(numel / BLOCK))
    return 2 * FP32 * numel


def _scratch_bytes(zero: Footprint, weight: Weight) -> int:
    name = zero.settings.config.of_network(weight.network).optimizer.name
    if name == "adamw8bit" and (zero.offloaded or not zero.on_cpu):
        return 0
    # Lean offload widens one gradient at a time for any optimizer but our kernel.
    widened = zero.twin_width * zero.is_lean
    return zero.fragment(weight.shape.numel()) * (FP32 * _SCRATCH_TENSORS[name] + widened)


def _fullest_share(zero: Footprint, sizes: Sequence[int]) -> int:
    """Of state that follows the masters, given its bytes for each trained parameter."""
    if zero.settings.stage in (1, 2):
        # Each rank has one stretch of the parameters laid end to end, and networks may differ in their state.
        cuts = np.interp(np.arange(zero.ranks + 1) * zero.shard, np.cumsum([0, *zero.trained]), np.cumsum([0, *sizes]))
        return round(np.diff(cuts).max())
    return math.ceil(sum(sizes) / (zero.ranks if zero.settings.stage else 1))


def _in_one_memory(parts: Held) -> Held:
    merged: Held = Counter()
    for (_, part), size in parts.items():
        merged[HOST, part] += size
    return merged


def _total(parts: Held, place: str) -> int:
    return sum(size for (where, _), size in parts.items() if where == place)
