"""The control groups that limit this process."""

from collections.abc import Iterator
from pathlib import Path

# By the type of the mounted file system.
_VERSIONS = {"cgroup": 1, "cgroup2": 2}


def enclosing_groups(controller: str, proc: Path = Path("/proc")) -> Iterator[tuple[int, Path]]:
    """The cgroup version and folder of this process's group and of each one above it.

    Slurm limits the job, and runs a step in a group below it.
    """
    groups = _own_groups(controller, proc)
    for line in (proc / "self/mountinfo").read_text().splitlines():
        # ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        version = _VERSIONS.get(filesystem[0])
        if version is None or version not in groups:
            continue
        if version == 1 and controller not in filesystem[-1].split(","):
            continue
        root = Path(mount[3])
        mount_point = Path(mount[4])
        # A container has only its own part of the tree mounted.
        group = groups[version]
        below = group.relative_to(root) if group.is_relative_to(root) else Path()
        for folder in (below, *below.parents):
            yield version, mount_point / folder


def _own_groups(controller: str, proc: Path) -> dict[int, Path]:
    """This process's group for that controller, by cgroup version."""
    groups = {}
    for line in (proc / "self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups[2] = Path(group)
        elif controller in controllers.split(","):
            groups[1] = Path(group)
    return groups
