"""Run a command until a deadline, and end it before it takes the machine's last memory."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .workloads import GIB

_POLL_SECONDS = 0.05
_MIN_AVAILABLE_BYTES = GIB
# How long a killed process may take to give back its pinned memory.
_EXIT_TIMEOUT_SECONDS = 20
_OUTPUT_BYTES = 200_000


@dataclass
class Outcome:
    """How a command ended. `failure` is None if it succeeded."""

    failure: str | None = None
    output: str = ""
    peak_resident_bytes: int = 0
    # The largest fall in the machine's available memory. It counts what a driver holds outside the resident size.
    peak_taken_bytes: int = 0


def supervise(
    command: Sequence[str],
    deadline: float,
    *,
    max_resident_bytes: float = float("inf"),
    grace_seconds: float = 0,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> Outcome:
    """Run `command` until `deadline`, a value of time.monotonic(). With `grace_seconds`, SIGINT precedes SIGKILL."""
    outcome = Outcome()
    with tempfile.TemporaryFile() as output:
        # It stays in our process group, so that whoever kills the group leaves nothing on the GPU.
        process = subprocess.Popen(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            # Should memory run out between two polls, the kernel picks this process.
            with suppress(OSError):
                Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
            outcome.failure = _watch(process, deadline, max_resident_bytes, outcome)
        finally:
            _end(process, grace_seconds)
        output.seek(max(0, output.tell() - _OUTPUT_BYTES))
        outcome.output = output.read().decode(errors="replace")
    if outcome.failure is None and process.returncode:
        outcome.failure = _cause(process.returncode, outcome.output)
    return outcome


def peak_resident_bytes(pid: int) -> int:
    """Some sandboxed kernels give only the current size. A process that has ended gives 0."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return 0
    sizes = re.findall(r"Vm(?:HWM|RSS):\s+(\d+) kB", status)
    return 1024 * max(map(int, sizes), default=0)


def _available_bytes() -> int:
    return 1024 * int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0])


def _watch(process: subprocess.Popen, deadline: float, max_resident_bytes: float, outcome: Outcome) -> str | None:
    """Note the peaks until the process ends, or return the reason to end it."""
    started = time.monotonic()
    available_before = _available_bytes()
    while process.poll() is None:
        resident = peak_resident_bytes(process.pid)
        available = _available_bytes()
        outcome.peak_resident_bytes = max(outcome.peak_resident_bytes, resident)
        outcome.peak_taken_bytes = max(outcome.peak_taken_bytes, available_before - available)
        if resident > max_resident_bytes:
            return f"ended by the memory watchdog, above {max_resident_bytes / GIB:.1f} GiB"
        if available < _MIN_AVAILABLE_BYTES:
            return f"ended by the memory watchdog at {resident / GIB:.1f} GiB, since the machine's memory ran out"
        if time.monotonic() > deadline:
            return f"timed out after {time.monotonic() - started:.0f} s"
        time.sleep(_POLL_SECONDS)
    return None


def _end(process: subprocess.Popen, grace_seconds: float) -> None:
    """Kill the process and its descendants, which may have sessions of their own."""
    if process.poll() is not None:
        return
    family = _family(process.pid)
    if grace_seconds:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
    for pid in family:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT_SECONDS)


def _family(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            # The parent's id is the second field after the name, which may itself hold spaces and brackets.
            parent = int(file.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(file.parent.name))
    family = [root]
    for pid in family:
        family.extend(children.get(pid, []))
    return family


def _cause(status: int, output: str) -> str:
    if status < 0:
        return f"died of {signal.Signals(-status).name}"
    errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)", output, re.MULTILINE)
    lines = errors or output.strip().splitlines() or ["no output"]
    return f"exit status {status}: {lines[-1][:300]}"
