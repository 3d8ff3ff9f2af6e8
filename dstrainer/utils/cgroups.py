"""The control groups that limit this process."""

from collections.abc import Iterator
from pathlib import Path


def enclosing_groups(controller: str, proc: Path = Path("/proc")) -> Iterator[tuple[int, Path]]:
    """The cgroup version and folder of this process's group and of each one above it.

    Slurm limits the job, and runs a step in a group below it.
    """
    groups = {}
    for line in (proc / "self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in (proc / "self/mountinfo").read_text().splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        kind, (root, top) = source[0], map(Path, mount[3:5])
        if kind not in groups or (kind == "cgroup" and controller not in source[-1].split(",")):
            continue
        # A container has only its own part of the tree mounted.
        below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
        for folder in (below, *below.parents):
            yield 1 if kind == "cgroup" else 2, top / folder
