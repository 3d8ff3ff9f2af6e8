"""How much memory this process has, and may have."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dstrainer.utils.cgroups import enclosing_groups

_LIMIT_FILES = {1: "memory.limit_in_bytes", 2: "memory.max"}


def resident_bytes() -> int:
    return _kilobytes(Path("/proc/self/status"), "VmRSS")


def peak_resident_bytes() -> int:
    """The most memory that this process has had resident so far."""
    # getrusage would report the launcher's peak if that was higher. Some sandboxed kernels have only the current size.
    status = Path("/proc/self/status").read_text()
    kilobytes = re.findall(r"Vm(?:HWM|RSS):\s+(\d+) kB", status)
    return 1024 * max(map(int, kilobytes), default=0)


def host_limit(already_held: int, proc: Path = Path("/proc")) -> tuple[int, str]:
    """The memory that the job can have on this node, counting what it holds already, and what sets that limit."""
    free = _kilobytes(proc / "meminfo", "MemAvailable") + already_held
    limits = [(min(free, _kilobytes(proc / "meminfo", "MemTotal")), "that is available")]
    with suppress(OSError):
        limits += [(limit, f"that {file} allows") for limit, file in _cgroup_limits(proc)]
    return min(limits)


def _kilobytes(file: Path, name: str) -> int:
    return 1024 * int(re.findall(rf"^{name}:\s+(\d+)", file.read_text(), re.MULTILINE)[0])


def _cgroup_limits(proc: Path) -> Iterator[tuple[int, Path]]:
    for version, folder in enclosing_groups("memory", proc):
        file = folder / _LIMIT_FILES[version]
        # "max" is no limit.
        with suppress(OSError, ValueError):
            yield int(file.read_text()), file
