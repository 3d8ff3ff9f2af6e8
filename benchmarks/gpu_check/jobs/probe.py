"""Describe the machine in the JSON file that the argument names. It also shows that the installation imports."""

import json
import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import cpuinfo
import psutil
import torch
from deepspeed.accelerator import get_accelerator

from dstrainer.optim.kernel import instruction_set
from dstrainer.utils.host_memory import host_limit, resident_bytes

from ..workloads import GIB


def describe_gpus() -> str:
    if shutil.which("nvidia-smi") is None:
        return "no nvidia-smi"
    query = ["nvidia-smi", "--query-gpu=name,driver_version,pcie.link.gen.max,pcie.link.width.max", "--format=csv"]
    lines = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.splitlines()
    return "; ".join(dict.fromkeys(lines[1:]))


def main(file: Path) -> None:
    device = torch.accelerator.current_accelerator()
    if device is None or get_accelerator().device_name() != device.type:
        sys.exit(f"torch's accelerator is {device}, and DeepSpeed's is {get_accelerator().device_name()}")
    free_bytes, total_bytes = torch.accelerator.get_memory_info()
    cores = len(os.sched_getaffinity(0))
    packages = [f"{name} {version(name)}" for name in ("transformers", "deepspeed", "bitsandbytes")]
    description = {
        "Device": f"{device.type}, {total_bytes / GIB:.1f} GiB; {torch.accelerator.device_count()} visible",
        "GPU, driver, PCIe generation and lanes": describe_gpus(),
        "Processor": f"{cpuinfo.get_cpu_info().get('brand_raw', platform.machine())}, {cores} logical cores",
        "Optimizer kernel": f"{instruction_set()}, {torch.get_num_threads()} threads",
        "Host memory": f"{psutil.virtual_memory().total / GIB:.1f} GiB",
        "System": f"Linux {platform.release()}, Python {platform.python_version()}",
        "Versions": ", ".join([f"torch {torch.__version__}", *packages]),
    }
    host_bytes, _ = host_limit(resident_bytes())
    file.write_text(json.dumps({"description": description, "host_bytes": host_bytes, "device_bytes": free_bytes}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
