"""How much memory this process has, and may have."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from dstrainer.utils.cgroups import enclosing_groups

# By cgroup version.
_LIMIT_FILES = {1: "memory.limit_in_bytes", 2: "memory.max"}


def resident_bytes() -> int:
    """The memory that this process has resident now."""
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """The most memory that this process has had resident so far."""
    # psutil has no peak on Linux, and getrusage would report the launcher's if that was higher.
    # Some sandboxed kernels have only the current size.
    status = Path("/proc/self/status").read_text()
    kilobytes = re.findall(r"Vm(?:HWM|RSS):\s+(\d+) kB", status)
    return 1024 * max(map(int, kilobytes), default=0)


def host_limit(already_held: int, proc: Path = Path("/proc")) -> tuple[int, str]:
    """The memory that the job can have on this node, counting what it holds already, and what sets that limit."""
    memory = psutil.virtual_memory()
    limits = [(min(memory.available + already_held, memory.total), "that is available")]
    with suppress(OSError):
        limits += [(limit, f"that {file} allows") for limit, file in _cgroup_limits(proc)]
    return min(limits)


def _cgroup_limits(proc: Path) -> Iterator[tuple[int, Path]]:
    """The memory limit of each enclosing cgroup, and the file that states it."""
    for version, folder in enclosing_groups("memory", proc):
        file = folder / _LIMIT_FILES[version]
        # "max" is no limit.
        with suppress(OSError, ValueError):
            yield int(file.read_text()), file
