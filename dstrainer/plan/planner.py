"""Plan one job under its own DeepSpeed config and under each preset."""

from dataclasses import dataclass, replace

from dstrainer.api.task import Task
from dstrainer.config import TrainConfig
from dstrainer.errors import UserError
from dstrainer.plan.estimate import Estimate, Layout, estimate
from dstrainer.plan.parameter_shapes import Inventory, build_shapes, first_line, take_inventory
from dstrainer.plan.trace_activations import trace_passes
from dstrainer.utils.host_memory import resident_bytes
from dstrainer.zero import accelerator
from dstrainer.zero.config.resolve import Settings, resolve_settings
from dstrainer.zero.memory_model import DEVICE, Stretch

# The rest is for the plan's own error, and on a GPU for the CUDA context and the allocator's gaps.
USABLE_SHARE = 0.9
# Fastest first. On a GPU that is by what a step moves between ranks and to the host. On the CPU offload moves nothing,
# and brings the fused kernel.
_ON_GPU = ("zero2", "zero3", "zero2_offload", "zero3_offload", "zero3_offload_all")
_ON_CPU = ("zero2_offload", "zero3_offload", "zero3_offload_all", "zero2", "zero3")


@dataclass(frozen=True)
class Hardware:
    ranks: int
    ranks_per_node: int
    # `auto`, `cpu` or `cuda`.
    accelerator: str
    # Of one device and of one node; None is not limited.
    device_memory: int | None
    host_memory: int | None

    def fits(self, need: Estimate) -> bool:
        pairs = (need.peaks[DEVICE], self.device_memory), (need.node_host_bytes, self.host_memory)
        return all(memory is None or size <= USABLE_SHARE * memory for size, memory in pairs)


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    layout: Layout
    settings: Settings
    inventory: Inventory
    need: Estimate
    # Why activations are not counted; None if they are.
    untraced: str | None
    # Fastest first; empty unless the hardware states some memory.
    presets: dict[str, Estimate]

    @property
    def fastest_fitting(self) -> str | None:
        return next((name for name, need in self.presets.items() if self.hardware.fits(need)), None)


def make_plan(task: Task, config: TrainConfig, hardware: Hardware) -> Plan:
    has_gpu = accelerator.device().type != "cpu"
    on_cpu = hardware.accelerator == "cpu" or (
        hardware.accelerator == "auto" and not has_gpu and hardware.device_memory is None
    )
    # Of hardware that is elsewhere, a GPU is taken to have bf16 and a CPU not to.
    precisions = accelerator.fast_precisions() if on_cpu != has_gpu else [] if on_cpu else ["bf16", "fp16"]
    settings = resolve_settings(config, hardware.ranks, precisions)
    networks, other_bytes = build_shapes(task, settings)
    inventory = take_inventory(task, networks, config, other_bytes)
    passes: list[list[Stretch]] = []
    untraced = None
    try:
        passes = trace_passes(task, networks, inventory, settings, on_cpu=on_cpu)
    except UserError:
        raise
    except Exception as error:
        untraced = f"{type(task).__name__}.loss cannot be traced without weights. {first_line(error)}"
    # By now this process has imported what a rank imports.
    layout = Layout(hardware.ranks, hardware.ranks_per_node, on_cpu, resident_bytes(), hardware.device_memory)
    presets = {}
    if hardware.device_memory or hardware.host_memory:
        unsharded = any(config.of_network(name).optimizer.name == "came" for name in networks)
        for name in ("zero0",) if unsharded else _ON_CPU if on_cpu else _ON_GPU:
            under_preset = resolve_settings(replace(settings.config, deepspeed=name), hardware.ranks, precisions)
            presets[name] = estimate(under_preset, inventory, layout, passes)
    need = estimate(settings, inventory, layout, passes)
    return Plan(hardware, layout, settings, inventory, need, untraced, presets)
