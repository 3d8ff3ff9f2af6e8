"""How the ranks of a job find each other."""

import ipaddress
import os
import secrets
import socket
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist

from dstrainer.errors import UserError
from dstrainer.launcher import Placement, await_count
from dstrainer.liveness import deadline

# Hosts start at different times, and import at different speeds.
_TIMEOUTS_TO_ARRIVE = 5


def start_process_group(
    placement: Placement, backend: str, device: torch.device, timeout: timedelta, peer_timeout: float
) -> None:
    """`timeout` is that of a collective."""
    # Unless it is told, NCCL guesses a rank's device from its number, and a wrong guess hangs the first barrier.
    join = partial(dist.init_process_group, backend, device_id=None if device.type == "cpu" else device)
    if placement.size == 1:
        # A lone process needs no port, so any number of them can run side by side.
        join(store=dist.HashStore(), rank=0, world_size=1)
        return
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UserError(f"{placement.size} ranks were started without {' and '.join(missing)}. Export both for rank 0.")
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface_for_gloo(address, port)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    seconds = _TIMEOUTS_TO_ARRIVE * peer_timeout
    complaint = (
        f"error: rank {placement.rank} has waited {seconds:g} s ({_TIMEOUTS_TO_ARRIVE} times --peer_timeout) for all "
        f"{placement.size} ranks to meet at {address}:{port}. Check the hosts with `dstrainer doctor --hostfile`."
    )
    with deadline(seconds, complaint):
        store = _open_store(placement, port, timeout)
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            store = dist.PrefixStore(_name_this_attempt(store, placement), store)
        join(store=store, rank=placement.rank, world_size=placement.size, timeout=timeout)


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
    """torchrun's store outlives a restart, with the old ranks' addresses in it, and nodes count restarts differently.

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
    """gloo offers its peers the address of the host's name, which Debian and Ubuntu map to the loopback interface."""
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
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if own in (each.address for each in addresses)), None)
