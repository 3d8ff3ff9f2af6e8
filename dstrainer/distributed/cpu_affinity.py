"""Divide a host's CPUs among its ranks, since the optimizer and the loader run on them."""

import math
import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from dstrainer.utils.cgroups import enclosing_groups


@dataclass(frozen=True)
class Allowance:
    """What one rank may use before the division."""

    host: str
    # Its affinity, which srun and mpirun may have narrowed already.
    cpus: frozenset[int]
    # The CPUs' worth of time that each enclosing cgroup allows, by its folder.
    quotas: Mapping[str, float] = field(default_factory=dict)
    # The NUMA node that its GPU is attached to, if known.
    device_node: int | None = None

    @classmethod
    def of_this_process(cls, device_node: int | None) -> "Allowance":
        return cls(socket.gethostname(), frozenset(os.sched_getaffinity(0)), cpu_quotas(), device_node)


def divide(ranks: Sequence[Allowance], rank: int, nodes: Mapping[int, frozenset[int]]) -> tuple[frozenset[int], int]:
    """That rank's CPUs and its number of threads. `nodes` has the CPUs of each NUMA node of its host."""
    same_host = [number for number, each in enumerate(ranks) if each.host == ranks[rank].host]
    local = _bind_to_nodes([ranks[number] for number in same_host], nodes)
    own = local[same_host.index(rank)]

    users: Counter[int] = Counter()
    for each in local:
        users.update(each.cpus)
    shares = [math.fsum(1 / users[cpu] for cpu in own.cpus)]
    for group, quota in own.quotas.items():
        members = [each for each in local if group in each.quotas]
        shares.append(quota / len(members))
    # The margin keeps a sum of fractions from rounding down a whole CPU.
    return own.cpus, max(1, math.floor(min(shares) + 1e-6))


def _bind_to_nodes(local: list[Allowance], nodes: Mapping[int, frozenset[int]]) -> list[Allowance]:
    """Narrow each rank to one NUMA node, so that its state lies in near memory, unless that leaves a node idle."""
    cpus = local[0].cpus
    if any(each.cpus != cpus for each in local):
        return local
    usable = [node for node in sorted(nodes) if nodes[node] & cpus]
    if not usable or len(local) % len(usable):
        return local

    even_spread = [usable[number * len(usable) // len(local)] for number in range(len(local))]
    chosen = []
    for each, default_node in zip(local, even_spread, strict=True):
        chosen.append(default_node if each.device_node is None else each.device_node)
    if sorted(chosen) != even_spread:
        return local
    return [replace(each, cpus=nodes[node] & cpus) for each, node in zip(local, chosen, strict=True)]


def bind(cpus: frozenset[int]) -> None:
    """Bind all of this process's threads to those CPUs, and so the threads that they start."""
    if cpus == os.sched_getaffinity(0):
        return
    for thread in psutil.Process().threads():
        # It may have ended.
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def usable_cpus() -> int:
    """How many CPUs this process can keep busy while the host's other ranks wait for it."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, cpu_quotas().values())])


def cpu_quotas(proc: Path = Path("/proc")) -> dict[str, float]:
    """The CPUs' worth of time that each enclosing cgroup with a limit allows, by its folder."""
    quotas = {}
    with suppress(OSError):
        for version, folder in enclosing_groups("cpu", proc):
            names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            # No limit reads "max" or -1.
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas[str(folder)] = quota / period
    return quotas


def numa_nodes(folder: Path = Path("/sys/devices/system/node")) -> dict[int, frozenset[int]]:
    """The CPUs of each NUMA node of this host."""
    nodes = {}
    for node in folder.glob("node[0-9]*"):
        cpus = frozenset(int(cpu.name.removeprefix("cpu")) for cpu in node.glob("cpu[0-9]*"))
        nodes[int(node.name.removeprefix("node"))] = cpus
    return nodes
