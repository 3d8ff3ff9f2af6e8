"""The parts that measure one feature of dstrainer's offloading each, mostly against a run without it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from .benchmark import measure, share_of
from .footprint import Capacity
from .results import Part, Row, steady
from .workloads import GIB, LLAMA_1B, LLAMA_8B, Side, Workload, stand_in_for
from .workspace import Workspace

MAX_HOST_BYTES_PER_PARAMETER = 6.3
# A machine with 64 GB of RAM, and what a 24 GB card has free beside the CUDA context.
SMALL_MACHINE = Capacity(host_bytes=64 * 10**9, device_bytes=23 * GIB)

_REPEATABLE = replace(LLAMA_1B, is_deterministic=True)
# Only a step's first forward pass can hide the update, and only a long one has activations worth offloading.
_LONG_PASSES = replace(_REPEATABLE, micro_batch_size=24, accumulation=1)
# Growth is measured from this share of the layers to all of them.
_SHALLOW_DIVISOR = 2


@dataclass(frozen=True)
class Feature:
    """`judge` gets each two rows in turn, if both were measured. The first is the one without the feature."""

    workload: Workload
    sides: list[Side]
    judge: Callable[[Part, Row, Row, Workload], None] | None = None
    machine: Capacity | None = None


def run_feature(workspace: Workspace, name: str, part: Part, deadline: float, save: Callable[[], None]) -> None:
    """Fill `part` in, and call `save` after each run."""
    feature = FEATURES[name]
    workload = stand_in_for(feature.workload) if workspace.simulated else feature.workload
    capacity = Capacity(workspace.host_bytes, workspace.device_bytes)
    if feature.machine:
        capacity = _shrunk(capacity, feature.machine, workspace.simulated)
        workload = replace(workload, ballast_bytes=workspace.device_bytes - capacity.device_bytes)
        part.notes.append(
            f"A run may take {capacity.host_bytes / GIB:.1f} GiB of host memory and {capacity.device_bytes / GIB:.1f} "
            "GiB of the device. A tensor fills the rest of the device, and is left out of the peak."
        )
    part.workload = asdict(workload)

    for number, side in enumerate(feature.sides):
        own_workload = _shallow(workload) if side.variant == "shallow" else workload
        if shortfall := capacity.shortfall(side, own_workload):
            row = Row.of(side, status="skipped", reason=shortfall)
        else:
            share = share_of(deadline, len(feature.sides) - number)
            row = measure(workspace, _with_folder(side, workspace.offload_dir), own_workload, share, capacity)
        part.rows.append(row)
        part.failed |= row.status == "failed"
        if feature.judge and number % 2 and part.rows[-2].status == row.status == "measured":
            feature.judge(part, part.rows[-2], row, workload)
        save()
        print(f"  {side.name}: {row.status}, {row.reason or f'in {row.wall_seconds:.0f} s'}")


def _shrunk(capacity: Capacity, machine: Capacity, simulated: bool) -> Capacity:
    # The simulated device's memory is the host's, so it gets only a token of ballast.
    device_bytes = capacity.device_bytes - 2**20 if simulated else machine.device_bytes
    return Capacity(min(capacity.host_bytes, machine.host_bytes), min(capacity.device_bytes, device_bytes))


def _shallow(workload: Workload) -> Workload:
    return replace(workload, layers=workload.layers // _SHALLOW_DIVISOR)


def _with_folder(side: Side, folder: Path | None) -> Side:
    if folder is None or side.options.get("deepspeed") != "zero3_nvme":
        return side
    return replace(side, options=side.options | {"offload_dir": str(folder)})


def _judge_host_bytes(part: Part, shallow: Row, deep: Row, workload: Workload) -> None:
    added = workload.parameters - _shallow(workload).parameters
    growth = (deep.host_peak_bytes - shallow.host_peak_bytes) / added
    if workload.is_stand_in:
        verdict = "not judged at this size"
    elif growth <= MAX_HOST_BYTES_PER_PARAMETER:
        verdict = "met"
    else:
        verdict = "**MISSED**"
        part.failed = True
    part.notes.append(
        f"ZeRO-{deep.stage}: from {_shallow(workload).layers} to {workload.layers} layers the host peak grows by "
        f"{growth:.2f} bytes per parameter. The target of {MAX_HOST_BYTES_PER_PARAMETER} is {verdict}."
    )


def _judge_disk(part: Part, in_memory: Row, on_disk: Row, workload: Workload) -> None:
    saved = (in_memory.host_peak_bytes - on_disk.host_peak_bytes) / workload.parameters
    part.notes.append(
        f"State on disk saves {saved:.2f} bytes of host memory per parameter. The update takes "
        f"{steady(on_disk.optimizer_seconds, workload):.3f} s against "
        f"{steady(in_memory.optimizer_seconds, workload):.3f} s, and {_step_times(in_memory, on_disk, workload)}."
    )
    _require_equal_losses(part, in_memory, on_disk)


def _judge_overlap(part: Part, blocking: Row, hidden: Row, workload: Workload) -> None:
    update = steady(hidden.optimizer_seconds, workload)
    waited = steady(hidden.optimizer_wait_seconds, workload)
    saved = steady(blocking.step_seconds, workload) - steady(hidden.step_seconds, workload)
    blocking_update = steady(blocking.update_seconds, workload)
    part.notes.append(
        f"ZeRO-{hidden.stage}: by the log, the step waits {waited:.3f} s for an update of {update:.3f} s, so "
        f"{1 - waited / update:.0%} is hidden. By the clock, {_step_times(blocking, hidden, workload)}, so "
        f"{saved / blocking_update:.0%} of the blocking update's {blocking_update:.3f} s is gone."
    )
    _require_equal_losses(part, blocking, hidden)


def _judge_activations(part: Part, kept: Row, offloaded: Row, workload: Workload) -> None:
    part.notes.append(
        f"With offloaded activations {_step_times(kept, offloaded, workload)}. The device peak changes by "
        f"{(offloaded.device_peak_bytes - kept.device_peak_bytes) / GIB:+.2f} GiB, and the host peak by "
        f"{(offloaded.host_peak_bytes - kept.host_peak_bytes) / GIB:+.2f} GiB."
    )
    _require_equal_losses(part, kept, offloaded)


def _step_times(without: Row, row: Row, workload: Workload) -> str:
    before = steady(without.step_seconds, workload)
    after = steady(row.step_seconds, workload)
    return f"a step takes {after:.3f} s against {before:.3f} s ({after / before - 1:+.1%})"


def _require_equal_losses(part: Part, without: Row, row: Row) -> None:
    if row.losses == without.losses:
        part.notes.append(f"ZeRO-{row.stage}: the losses are equal.")
        return
    part.failed = True
    part.notes.append(f"ZeRO-{row.stage}: the losses **DIFFER**: {row.losses} against {without.losses}.")


def _ours(stage: int, variant: str = "", **options: object) -> Side:
    return Side("dstrainer", stage, variant=variant, options=options)


FEATURES = {
    "host-bytes": Feature(
        replace(LLAMA_1B, steps=3, saves=True),
        [_ours(3, "shallow"), _ours(3, "deep"), _ours(2, "shallow"), _ours(2, "deep")],
        _judge_host_bytes,
    ),
    "8b-24gb": Feature(LLAMA_8B, [_ours(3), _ours(2)], machine=SMALL_MACHINE),
    "nvme": Feature(_REPEATABLE, [_ours(3, "in memory"), _ours(3, "on disk", deepspeed="zero3_nvme")], _judge_disk),
    "overlap": Feature(
        _LONG_PASSES,
        [
            _ours(3, "blocking", overlap_update=False),
            _ours(3, "hidden"),
            _ours(2, "blocking", overlap_update=False),
            _ours(2, "hidden"),
        ],
        _judge_overlap,
    ),
    "activations": Feature(
        _LONG_PASSES, [_ours(3, "kept"), _ours(3, "offloaded", offload_activations=True)], _judge_activations
    ),
}
