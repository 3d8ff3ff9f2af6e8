"""How the ranks of a job find each other."""

import ipaddress
import os
import secrets
import socket
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist

from dstrainer.distributed.heartbeat import deadline
from dstrainer.distributed.launcher import Placement, await_count
from dstrainer.errors import UserError

# Times --peer_timeout. Hosts start at different times, and import at different speeds.
_JOIN_TIMEOUT_FACTOR = 5
_MAX_TIMEOUT_MINUTES = 20_000


def start_process_group(
    placement: Placement, backend: str, device: torch.device, timeout: timedelta, peer_timeout: float
) -> None:
    """Join torch's default process group. `timeout` is that of a collective."""
    # Unless it is told, NCCL guesses a rank's device from its number, and a wrong guess hangs the first barrier.
    join = partial(dist.init_process_group, backend, device_id=None if device.type == "cpu" else device)
    if placement.size == 1:
        # A lone process needs no port, so any number of them can run side by side.
        join(store=dist.HashStore(), rank=0, world_size=1)
        return
    address, port = _master_address_and_port(placement)
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        interface = _interface_for_gloo(address, port)
        if interface:
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    seconds = _JOIN_TIMEOUT_FACTOR * peer_timeout
    message = (
        f"error: rank {placement.rank} has waited {seconds:g} s ({_JOIN_TIMEOUT_FACTOR} times --peer_timeout) for all "
        f"{placement.size} ranks to meet at {address}:{port}. Check the hosts with `dstrainer doctor --hostfile`."
    )
    with deadline(seconds, message):
        store = _open_store(placement, port, timeout)
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            store = dist.PrefixStore(_name_this_attempt(store, placement), store)
        join(store=store, rank=placement.rank, world_size=placement.size, timeout=timeout)


def collective_timeout() -> timedelta:
    """How long a collective may take, from DeepSpeed's own variable."""
    minutes = os.environ.get("DEEPSPEED_TIMEOUT", "30")
    if not minutes.isdecimal() or not 0 < int(minutes) <= _MAX_TIMEOUT_MINUTES:
        raise UserError(f"DEEPSPEED_TIMEOUT is {minutes!r}; it must be from 1 to {_MAX_TIMEOUT_MINUTES} whole minutes.")
    return timedelta(minutes=int(minutes))


def _master_address_and_port(placement: Placement) -> tuple[str, int]:
    """Where the ranks meet. mpirun and srun do not say, so it is worked out and put in the variables torch reads."""
    env = os.environ
    if "MASTER_ADDR" not in env:
        env["MASTER_ADDR"] = _address_of_rank_0(placement)
    # Two jobs of Slurm may share a node.
    default_port = 20000 + int(env["SLURM_JOB_ID"]) % 10000 if "SLURM_JOB_ID" in env else 29500
    env.setdefault("MASTER_PORT", str(default_port))
    return env["MASTER_ADDR"], int(env["MASTER_PORT"])


def _address_of_rank_0(placement: Placement) -> str:
    if placement.local_size == placement.size:
        return "127.0.0.1"
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        is_from_srun = os.environ.get("SLURM_STEP_NUM_TASKS") == str(placement.size)
        with suppress(OSError, subprocess.SubprocessError):
            command = ["scontrol", "show", "hostnames", nodes if is_from_srun else os.environ["SLURM_JOB_NODELIST"]]
            result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
            return result.stdout.split()[0]
    raise UserError(
        f"{placement.size} ranks on several hosts were started without MASTER_ADDR. Set it to rank 0's host: with "
        "mpirun's -x MASTER_ADDR=HOST, in .deepspeed_env, or in each host's environment."
    )


def _open_store(placement: Placement, port: int, timeout: timedelta) -> Any:
    try:
        return next(dist.rendezvous("env://", placement.rank, placement.size, timeout=timeout))[0]
    except dist.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        raise UserError(
            f"Port {port} is in use on rank 0's host, perhaps by another job. Choose another with the launcher's "
            "--master_port, or with MASTER_PORT for the scripts in launch/."
        ) from None


def _name_this_attempt(store: Any, placement: Placement) -> str:
    """Agree with the other ranks on a key prefix that no earlier attempt of this job has used.

    torchrun's store outlives a restart, with the old ranks' addresses in it, and nodes count restarts differently.
    An attempt is complete only when all its ranks have joined, so one that is complete without this rank is old.
    """
    if placement.rank == 0:
        name = secrets.token_hex(8)
        store.set("attempt", name)
        await_count(store, f"{name}-joined", placement.size - 1, float("inf"))
        store.set(f"{name}-complete", "")
        return name
    joined = None
    while True:
        name = store.get("attempt").decode()
        complete = store.check([f"{name}-complete"])
        if complete and name == joined:
            return name
        if not complete and name != joined:
            store.add(f"{name}-joined", 1)
            joined = name
        time.sleep(0.05)


def _interface_for_gloo(address: str, port: int) -> str | None:
    """The network interface that leads to rank 0, if gloo would not find it by itself.

    gloo offers its peers the address of the host's name, which Debian and Ubuntu map to the loopback interface.
    """
    with suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    try:
        family, kind, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            # This sends nothing; it has the kernel choose the route.
            probe.connect(target)
            own = probe.getsockname()[0]
    except OSError:
        return None
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            return name
    return None
