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
    mates = [number for number, each in enumerate(ranks) if each.host == ranks[rank].host]
    local = _bound_to_nodes([ranks[number] for number in mates], nodes)
    own = local[mates.index(rank)]
    users = Counter(cpu for each in local for cpu in each.cpus)
    shares = [math.fsum(1 / users[cpu] for cpu in own.cpus)]
    for group, quota in own.quotas.items():
        shares.append(quota / sum(group in each.quotas for each in local))
    return own.cpus, max(1, math.floor(min(shares) + 1e-6))


def _bound_to_nodes(local: list[Allowance], nodes: Mapping[int, frozenset[int]]) -> list[Allowance]:
    """Each rank on one NUMA node, so that its state lies in near memory; but only if that leaves no node idle."""
    cpus = local[0].cpus
    usable = [node for node in sorted(nodes) if nodes[node] & cpus]
    if any(each.cpus != cpus for each in local) or not usable or len(local) % len(usable):
        return local
    in_turn = [usable[number * len(usable) // len(local)] for number in range(len(local))]
    chosen = [node if each.device_node is None else each.device_node for each, node in zip(local, in_turn, strict=True)]
    if sorted(chosen) != in_turn:
        return local
    return [replace(each, cpus=nodes[node] & cpus) for each, node in zip(local, chosen, strict=True)]


def bind(cpus: frozenset[int]) -> None:
    """All of this process's threads, and so those that they start."""
    if cpus == os.sched_getaffinity(0):
        return
    for thread in psutil.Process().threads():
        # It may have ended.
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def cpu_quotas(proc: Path = Path("/proc")) -> dict[str, float]:
    quotas = {}
    with suppress(OSError):
        for version, folder in enclosing_groups("cpu", proc):
            names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            # No limit reads "max" or -1.
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    quotas[str(folder)] = quota / period
    return quotas


def numa_nodes(folder: Path = Path("/sys/devices/system/node")) -> dict[int, frozenset[int]]:
    return {
        int(node.name.removeprefix("node")): frozenset(int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*"))
        for node in folder.glob("node[0-9]*")
    }
