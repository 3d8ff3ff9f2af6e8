"""Runs on each host. It reports on the host, and then takes part in an all-reduce if stdin asks it to."""

import json
import os
import platform
import shutil
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from dstrainer.errors import UserError
from dstrainer.utils.atomic_files import claim
from dstrainer.utils.host_memory import host_limit

# Marks an answer among whatever else the login shell and the libraries print.
PREFIX = "dstrainer-probe "
ALL_REDUCE_BYTES = 1 << 25
_PACKAGES = ("dstrainer", "torch", "deepspeed", "transformers", "bitsandbytes", "safetensors")


def _answer(values: dict[str, Any]) -> None:
    print(f"\n{PREFIX}{json.dumps(values)}", flush=True)


def _describe_host() -> dict[str, Any]:
    from dstrainer.optim import kernel
    from dstrainer.zero import accelerator

    try:
        kernel_report = {"kernel": kernel.instruction_set()}
    except UserError as error:
        kernel_report = {"kernel_error": str(error)}
    versions = {name: metadata.version(name) for name in _PACKAGES}
    memory, _ = host_limit(0)
    return {
        "versions": {"Python": platform.python_version(), **versions},
        "devices": accelerator.device_count(),
        **kernel_report,
        "memory": memory,
        "address": _own_address(),
    }


def _own_address() -> str:
    """The address at which ssh reached this host."""
    # The client's address and port, then the server's.
    connection = os.environ.get("SSH_CONNECTION", "").split()
    return connection[2] if len(connection) > 2 else "127.0.0.1"


def _describe_disk(marker: Path, host: str) -> dict[str, Any]:
    """Report on the disk. Hosts that share it report the same `disk`: the first of them to claim the marker."""
    try:
        claim(marker, host)
        # The first host may not have written its name yet.
        for _ in range(100):
            first = marker.read_text(encoding="utf-8")
            if first:
                break
            time.sleep(0.05)
        return {"disk": first, "free": shutil.disk_usage(marker.parent).free}
    except OSError as error:
        return {"disk_error": f"{marker.parent}: {error.strerror}"}


def _time_all_reduce(timeout: float) -> float:
    import torch
    import torch.distributed as dist

    from dstrainer.zero import accelerator

    accelerator.join_job(timeout)
    values = torch.empty(ALL_REDUCE_BYTES // 4, device=accelerator.device())
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        dist.all_reduce(values.fill_(1))
        if values[-1].item() != dist.get_world_size():
            raise UserError("The all-reduce gave a wrong sum.")
        seconds.append(time.perf_counter() - started)
    dist.barrier()
    dist.destroy_process_group()
    return min(seconds)


def _main(host: str, output_dir: str, token: str, timeout: str) -> None:
    folder = Path(output_dir).expanduser().absolute()
    nearest_existing = next(each for each in (folder, *folder.parents) if each.exists())
    marker = nearest_existing / f".doctor-{token}"
    try:
        _answer(_describe_host() | _describe_disk(marker, host))
        request = sys.stdin.readline()
    finally:
        with suppress(OSError):
            marker.unlink()
    if request:
        os.environ.update(json.loads(request))
        _answer({"seconds": _time_all_reduce(float(timeout))})


if __name__ == "__main__":
    _main(*sys.argv[1:])
