"""Plan one job under its own options, and find those that suit the hardware."""

from contextlib import suppress
from dataclasses import dataclass

from dstrainer.api.task import Task
from dstrainer.config import TrainConfig
from dstrainer.errors import UserError
from dstrainer.plan.encoder_memory import HasEncoders, TaskOptions
from dstrainer.plan.estimate import Estimate, Layout
from dstrainer.plan.hardware import Hardware
from dstrainer.plan.parameter_shapes import Inventory, build_on_meta_device, first_line, take_inventory, with_encoders
from dstrainer.plan.search import Candidate, Search
from dstrainer.plan.state_sizes import total_steps
from dstrainer.plan.task_savings import SavingsSearch
from dstrainer.plan.trace_activations import Tracer
from dstrainer.tensors.quantized import can_shard
from dstrainer.utils.host_memory import resident_bytes
from dstrainer.zero import accelerator
from dstrainer.zero.config.resolve import resolve_settings
from dstrainer.zero.config.settings import Settings


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    layout: Layout
    settings: Settings
    inventory: Inventory
    # Under the job's own options.
    estimate: Estimate
    # Why activations are not counted; None if they are.
    trace_problem: str | None
    # The job under each preset, fastest first; empty unless the hardware states some memory.
    presets: dict[str, Estimate]
    # The fastest way to run it that fits, if there is one.
    choice: Candidate | None
    # The run's length, for the wear of a drive; None if it is not known, or nothing goes to one.
    steps: int | None
    # Changes to the task's own options that would need less memory.
    savings: list[TaskOptions]


def make_plan(task: Task, config: TrainConfig, hardware: Hardware) -> Plan:
    """Estimate the job's memory on that hardware, which need not be this machine's."""
    on_cpu = _plans_for_cpu(hardware)
    precisions = _fast_precisions(on_cpu=on_cpu)
    settings = resolve_settings(config, hardware.ranks, precisions)
    networks, other_device_bytes = build_on_meta_device(task, settings)
    inventory = with_encoders(take_inventory(task, networks, config, other_device_bytes), task)
    is_shardable = can_shard(networks.values())

    trace_problem = None
    try:
        tracer = Tracer(task, networks, inventory, settings, precisions, on_cpu=on_cpu)
        tracer.trace(settings.micro_batch_size)
    except UserError:
        raise
    except Exception as error:
        tracer = None
        trace_problem = f"{type(task).__name__}.loss cannot be traced without weights. {first_line(error)}"

    # By now this process has imported what a rank imports.
    layout = Layout(hardware.ranks, hardware.ranks_per_node, on_cpu, resident_bytes(), hardware.device_memory)
    search = Search(settings, inventory, layout, hardware, tracer, is_shardable)
    own = search.evaluate(settings)
    presets = {}
    choice = None
    savings = []
    if hardware.device_memory or hardware.host_memory:
        presets = search.compare_presets()
        choice = search.choose(own, may_grow=not config.micro_batch_size)
        if choice is None and isinstance(task, HasEncoders):
            savings = task.memory_savings()
            choice = SavingsSearch(task, search, may_grow=not config.micro_batch_size).choose()
    spills = any(each and each.settings.spill_dir for each in (own, choice))
    steps = _steps(task, settings) if spills else None
    return Plan(hardware, layout, settings, inventory, own.estimate, trace_problem, presets, choice, steps, savings)


def _steps(task: Task, settings: Settings) -> int | None:
    config = settings.config
    if config.max_epochs or not config.max_steps:
        # A video run can be planned before its clips exist.
        with suppress(UserError, OSError):
            return total_steps(settings, len(task.train_data()))
    return config.max_steps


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
