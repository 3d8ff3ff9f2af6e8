"""Join the job's process group, however the process was started, and learn about the hardware."""

import os
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from dstrainer.config import TrainConfig
from dstrainer.distributed import cpu_affinity
from dstrainer.distributed.host_group import HostGroup
from dstrainer.distributed.launcher import Placement
from dstrainer.distributed.rendezvous import collective_timeout, start_process_group
from dstrainer.errors import UserError
from dstrainer.utils.devices import computes_in_bf16

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def join_job(peer_timeout: float = TrainConfig.peer_timeout) -> None:
    """Join the process group, take this rank's device and cores, and start DeepSpeed's communication.

    A process that has joined already keeps its group, device and cores.
    """
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        # This op takes minutes to compile, and leaks.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # torch computes in fp16 on any CPU; DeepSpeed only admits those that do it fast.
        accelerator.is_fp16_supported = lambda: True
    placement = Placement.from_environment()
    os.environ["LOCAL_RANK"] = str(placement.local_rank)
    if not dist.is_initialized():
        _take_device(placement)
        backend = accelerator.communication_backend_name()
        start_process_group(placement, backend, device(), collective_timeout(), peer_timeout)
        _take_cores(placement)
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
    # ZeRO reduces over a group of its own, which would get torch's default timeout.
    deepspeed.comm.comm.cdb.new_group = partial(dist.new_group, timeout=collective_timeout())


def _take_device(placement: Placement) -> None:
    accelerator = get_accelerator()
    if accelerator.device_name() != "cpu" and placement.local_rank >= accelerator.device_count():
        raise UserError(
            f"Local rank {placement.local_rank} has no device: this node shows {accelerator.device_count()}. "
            "Start one rank for each GPU, and let every rank see all of the node's GPUs."
        )
    accelerator.set_device(placement.local_rank)


def _take_cores(placement: Placement) -> None:
    """Bind this rank to its part of the host's cores and size torch's thread pool, unless OMP_NUM_THREADS is set."""
    with closing(HostGroup()) as world:
        ranks = world.all_gather(cpu_affinity.Allowance.of_this_process(_numa_node_of_device()))
    omp_threads = os.environ.get("OMP_NUM_THREADS")
    # torchrun sets it to 1 by default, which would leave the host optimizer one core per rank.
    is_torchrun_default = omp_threads == "1" and dist.is_torchelastic_launched() and placement.local_size > 1
    if omp_threads and not is_torchrun_default:
        return
    cpus, threads = cpu_affinity.divide(ranks, placement.rank, cpu_affinity.numa_nodes())
    cpu_affinity.bind(cpus)
    if not is_torchrun_default:
        # torch's own number leaves out the second thread of each core.
        threads = min(threads, torch.get_num_threads())
    torch.set_num_threads(threads)


def _numa_node_of_device() -> int | None:
    with suppress(AttributeError, OSError):
        card = torch.get_device_module(device()).get_device_properties(device())
        address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        node = int(Path("/sys/bus/pci/devices", address, "numa_node").read_text())
        return node if node >= 0 else None
    return None


def device() -> torch.device:
    """This rank's device."""
    return torch.device(get_accelerator().current_device_name())


def free_device_bytes() -> int:
    """The device's free memory, including the unused blocks in torch's cache."""
    free, _ = torch.accelerator.get_memory_info()
    return free + torch.accelerator.memory_reserved() - torch.accelerator.memory_allocated()


def device_count() -> int | None:
    """The number of this node's devices. None on the CPU, where any number of ranks can share a host."""
    accelerator = get_accelerator()
    return None if accelerator.device_name() == "cpu" else int(accelerator.device_count())


def fast_precisions() -> list[str]:
    """The 16-bit formats that this rank's hardware computes in natively, the better one first."""
    if device().type == "cpu":
        flags = set(Path("/proc/cpuinfo").read_text().split())
        return ["bf16"] if flags & {"avx512_bf16", "amx_bf16", "bf16"} else []
    return ["bf16", "fp16"] if computes_in_bf16(device()) else ["fp16"]
