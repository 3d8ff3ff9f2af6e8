"""A benchmark part: each side in a process of its own, one after another."""

import json
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict

from .footprint import Capacity, host_bytes
from .results import Part, Row
from .workloads import SIDES, Side, Workload, sides_of, workload_of
from .workspace import Workspace


def run_benchmark(workspace: Workspace, name: str, part: Part, deadline: float, save: Callable[[], None]) -> None:
    """Fill `part` in, and call `save` after each side."""
    sides = sides_of(name)
    workload = workload_of(name, workspace.device_bytes, workspace.simulated)
    capacity = Capacity(workspace.host_bytes, workspace.device_bytes)
    if workspace.simulated and name != "1b":
        capacity = _without_room_for_peers(capacity, workload)
        part.notes.append("The simulation leaves the peers too little host memory for the full depth, on purpose.")
    if "-cut-" in name:
        full_depth = workload.layers
        workload = capacity.deepest(sides, workload)
        part.notes.append(f"Cut to {workload.layers} of {full_depth} layers, by the estimates of every side's memory.")
    part.workload = asdict(workload)

    fitting = [side for side in sides if not capacity.shortfall(side, workload)]
    build_failures = None
    for side in sides:
        # Ours come first, and so never wait for the peers' builds.
        if not side.is_ours and build_failures is None:
            build_failures = _build_ops(workspace, fitting, deadline)
        if side not in fitting:
            row = Row.of(side, status="skipped", reason=capacity.shortfall(side, workload))
        elif not side.is_ours and side.op_builder in build_failures:
            row = Row.of(side, status="failed", reason=build_failures[side.op_builder])
        else:
            share = share_of(deadline, len(fitting) - fitting.index(side))
            row = measure(workspace, side, workload, share, Capacity(workspace.host_bytes, workspace.device_bytes))
        row.estimated_host_bytes = host_bytes(side, workload)
        part.rows.append(row)
        if side.is_ours and row.status == "failed":
            part.failed = True
        save()
        print(f"  {side.name}: {row.status}, {row.reason or f'in {row.wall_seconds:.0f} s'}")


def _without_room_for_peers(capacity: Capacity, workload: Workload) -> Capacity:
    """Have a tiny model take the path of a large one, on which the peers are skipped and the depth is cut."""
    least = min(host_bytes(side, workload) for side in SIDES if not side.is_ours)
    return Capacity(min(capacity.host_bytes, least - 1), capacity.device_bytes)


def share_of(deadline: float, runs: int) -> float:
    """The deadline of the next of `runs`: nearly twice an even share, so that one that hangs leaves the rest time."""
    now = time.monotonic()
    return now + (deadline - now) * 2 / (runs + 1)


def _build_ops(workspace: Workspace, sides: list[Side], deadline: float) -> dict[str, str]:
    """Compile the peers' ops outside their processes' time and memory. Return the reason for each that failed."""
    built = workspace.folder / "built-ops"
    built.mkdir(exist_ok=True)
    builders = {side.op_builder for side in sides if side.op_builder}
    builders -= {file.name for file in built.iterdir()}
    if not builders:
        return {}
    print("  Compiling the peers' ops")
    outcome = workspace.python(workspace.job("build_ops", built, *sorted(builders)), share_of(deadline, 2))
    # A killed build leaves its lock, for which the next part's would wait for ever.
    for lock in workspace.extensions.rglob("lock"):
        lock.unlink()
    builders -= {file.name for file in built.iterdir()}
    return dict.fromkeys(builders, f"its op did not compile: {outcome.failure}")


def measure(workspace: Workspace, side: Side, workload: Workload, deadline: float, capacity: Capacity) -> Row:
    """Train in a process that is ended if it takes more host memory than `capacity` has."""
    started = time.monotonic()
    if started >= deadline:
        return Row.of(side, status="failed", reason="the part's deadline passed before its turn")
    folder = workspace.folder / "run"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps({"side": asdict(side), "workload": asdict(workload)}))
    job = workspace.job("train_ours" if side.is_ours else "train_peer", folder)
    outcome = workspace.python(job, deadline, max_resident_bytes=capacity.host_bytes)

    file = folder / "figures.json"
    figures = json.loads(file.read_text()) if file.exists() else {}
    row = Row.of(side, **figures)
    row.host_peak_bytes = max(row.host_peak_bytes, outcome.peak_resident_bytes)
    row.fall_in_available_bytes = outcome.peak_taken_bytes
    row.wall_seconds = time.monotonic() - started
    if failure := outcome.failure or _fault_in(row.losses, workload):
        row.status = "failed"
        row.reason = f"{failure} ({len(row.losses)} of {workload.steps} steps done)"
    return row


def _fault_in(losses: list[float], workload: Workload) -> str | None:
    if len(losses) != workload.steps:
        return "it stopped early"
    if not all(map(math.isfinite, losses)) or losses[-1] >= losses[0]:
        return "the loss did not fall"
    return None
