"""Plan one job under its own DeepSpeed config and under each preset."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from dstrainer.api.task import Task
from dstrainer.config import TrainConfig
from dstrainer.errors import UserError
from dstrainer.plan.estimate import Estimate, Layout, estimate_memory
from dstrainer.plan.parameter_shapes import Inventory, build_on_meta_device, first_line, take_inventory
from dstrainer.plan.state_sizes import network_backend
from dstrainer.plan.trace_activations import trace_passes
from dstrainer.tensors.quantized import can_shard
from dstrainer.utils.host_memory import resident_bytes
from dstrainer.zero import accelerator
from dstrainer.zero.config.resolve import resolve_settings
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.memory_model import DEVICE, Stretch

# The share of memory that a plan may fill. The rest is for the plan's own error, and on a GPU for the CUDA
# context and the allocator's gaps.
USABLE_SHARE = 0.9
# Fastest first. On a GPU that is by what a step moves between ranks and to the host. On the CPU offload moves nothing,
# and brings the fused kernel.
_GPU_PRESETS = ("zero2", "zero3", "zero2_offload", "zero3_offload", "zero3_offload_all")
_CPU_PRESETS = ("zero2_offload", "zero3_offload", "zero3_offload_all", "zero2", "zero3")


@dataclass(frozen=True)
class Hardware:
    ranks: int
    ranks_per_node: int
    # `auto`, `cpu` or `cuda`.
    accelerator: str
    # Of one device and of one node; None is not limited.
    device_memory: int | None
    host_memory: int | None

    def fits(self, estimate: Estimate) -> bool:
        if self.device_memory is not None and estimate.peaks[DEVICE] > USABLE_SHARE * self.device_memory:
            return False
        return self.host_memory is None or estimate.node_host_bytes <= USABLE_SHARE * self.host_memory


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    layout: Layout
    settings: Settings
    inventory: Inventory
    # Under the job's own DeepSpeed config.
    estimate: Estimate
    # Why activations are not counted; None if they are.
    trace_problem: str | None
    # Fastest first; empty unless the hardware states some memory.
    presets: dict[str, Estimate]

    @property
    def fastest_fitting(self) -> str | None:
        """The fastest preset that fits the hardware, if any does."""
        for name, estimate in self.presets.items():
            if self.hardware.fits(estimate):
                return name
        return None


def make_plan(task: Task, config: TrainConfig, hardware: Hardware) -> Plan:
    """Estimate the job's memory on that hardware, which need not be this machine's."""
    on_cpu = _plans_for_cpu(hardware)
    precisions = _fast_precisions(on_cpu=on_cpu)
    settings = resolve_settings(config, hardware.ranks, precisions)
    networks, other_device_bytes = build_on_meta_device(task, settings)
    inventory = take_inventory(task, networks, config, other_device_bytes)

    passes: list[list[Stretch]] = []
    trace_problem = None
    try:
        passes = trace_passes(task, networks, inventory, settings, on_cpu=on_cpu)
    except UserError:
        raise
    except Exception as error:
        trace_problem = f"{type(task).__name__}.loss cannot be traced without weights. {first_line(error)}"

    # By now this process has imported what a rank imports.
    layout = Layout(hardware.ranks, hardware.ranks_per_node, on_cpu, resident_bytes(), hardware.device_memory)
    presets = {}
    if hardware.device_memory or hardware.host_memory:
        for name in _candidate_presets(settings, networks, on_cpu=on_cpu):
            under_preset = resolve_settings(replace(settings.config, deepspeed=name), hardware.ranks, precisions)
            if under_preset.stage < 3 or can_shard(networks.values()):
                presets[name] = estimate_memory(under_preset, inventory, layout, passes)
    estimate = estimate_memory(settings, inventory, layout, passes)
    return Plan(hardware, layout, settings, inventory, estimate, trace_problem, presets)


def _this_host_has_gpu() -> bool:
    return accelerator.device().type != "cpu"


def _plans_for_cpu(hardware: Hardware) -> bool:
    if hardware.accelerator == "auto":
        return not _this_host_has_gpu() and hardware.device_memory is None
    return hardware.accelerator == "cpu"


def _fast_precisions(*, on_cpu: bool) -> list[str]:
    """The hardware's native 16-bit formats. If it is elsewhere, a GPU is taken to have bf16 and a CPU not to."""
    is_like_this_host = on_cpu != _this_host_has_gpu()
    if is_like_this_host:
        return accelerator.fast_precisions()
    return [] if on_cpu else ["bf16", "fp16"]


def _candidate_presets(settings: Settings, networks: Iterable[str], *, on_cpu: bool) -> tuple[str, ...]:
    """The presets that the job's optimizers can run under, fastest first."""
    if any(network_backend(settings, name).needs_whole_tensors for name in networks):
        return ("zero0",)
    return _CPU_PRESETS if on_cpu else _GPU_PRESETS
