"""What a launcher provides: this process's place in the job, and a store to meet the others in."""

import functools
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import psutil

_NODE_LAUNCHER = "deepspeed.launcher.launch"
_LAUNCHERS = {_NODE_LAUNCHER, "deepspeed", "deepspeed.pt", "ds", "torchrun", "torch.distributed.run", "slurmstepd"}
_LAUNCHERS |= {"mpirun", "orterun", "prterun", "orted", "prted"}
# The rank, size, local rank and local size of OpenMPI, MVAPICH, and MPICH or Intel MPI.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class Placement:
    """This process's rank and the number of ranks, in the whole job and on its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "Placement":
        """Read the variables of deepspeed, torchrun, mpirun or srun; a process without any is alone."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            local_size = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), int(local_size))
        # Before Slurm's, since within a job mpirun starts one daemon for each node through srun.
        for names in _MPI_VARIABLES:
            if all(name in env for name in names):
                return cls(*(int(env[name]) for name in names))
        # A batch script has SLURM_PROCID too, but only srun's tasks have the step's size.
        if "SLURM_STEP_NUM_TASKS" in env:
            rank = int(env["SLURM_PROCID"])
            size = int(env["SLURM_STEP_NUM_TASKS"])
            return cls(rank, size, int(env["SLURM_LOCALID"]), _slurm_tasks_on_this_node())
        return cls()


def _slurm_tasks_on_this_node() -> int:
    """This node's entry in Slurm's list, which writes 8, 8, 8 and 4 tasks as 8(x3),4."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = []
    for tasks, nodes in runs:
        counts += [int(tasks)] * int(nodes or 1)
    return counts[int(os.environ.get("SLURM_NODEID", 0))] if counts else 1


@functools.cache
def launchers() -> dict[psutil.Process, str]:
    """The ancestors that launch this rank, as of the first call. A user's shell is none: a job may outlive that."""
    found = {}
    under_pdsh = False
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            words = ancestor.cmdline()
            program = _program_name(ancestor, words)
            if program in _LAUNCHERS or (under_pdsh and program.startswith("sshd")):
                found[ancestor] = program
            # pdsh has sshd start DeepSpeed's launcher for the node, through `sh -c`.
            under_pdsh = program == _NODE_LAUNCHER or (under_pdsh and words[1:2] == ["-c"])
    return found


def _program_name(process: psutil.Process, words: list[str]) -> str:
    """The script or module that a Python process runs, or the name of any other. `words` are its command line."""
    if words and PurePath(words[0]).name.startswith("python"):
        for word in words[1:]:
            if not word.startswith("-"):
                return PurePath(word).name
    return process.name()


def departed_launcher() -> str | None:
    """The name of a launcher of this rank that has ended, if any has."""
    for process, program in launchers().items():
        with suppress(psutil.NoSuchProcess):
            # Asked for the status too, since one that nobody has waited for still counts as running.
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                continue
        return program
    return None


def await_count(store: Any, key: str, count: int, seconds: float) -> bool:
    """Wait for the store's counter `key` to reach `count`, and return whether it did within `seconds`."""
    deadline = time.monotonic() + seconds
    while store.add(key, 0) < count:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
