"""A torch device, `sim`, that computes on the CPU and is as strict as CUDA. See docs/simulated-device.md."""

import atexit
import functools
import importlib.util
import os
import sys

import torch

from simulated_device import bitsandbytes_kernels, collectives, deepspeed_accelerator, device_module, native, reports
from simulated_device.reports import counters, drain, reset_peaks, trace

__all__ = ["counters", "drain", "install", "reset_peaks", "trace"]

DEFAULT_CAPACITY = 80 * 2**30


@functools.cache
def install():
    """Make `sim` this process's accelerator, for torch and for DeepSpeed."""
    if "deepspeed" in sys.modules:
        raise RuntimeError("Call simulated_device.install() before DeepSpeed is imported, which fixes its accelerator.")
    # torch would pin memory with a real GPU's allocator.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _start_device()
    collectives.register()
    deepspeed_accelerator.register()
    if importlib.util.find_spec("bitsandbytes"):
        bitsandbytes_kernels.register()


def _start_device():
    # There is always a second device, so that a rank can be caught using one that is not its own.
    device_count = max(2, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    own_device = int(os.environ.get("LOCAL_RANK", 0))
    capacity = int(os.environ.get("SIMULATED_DEVICE_BYTES", DEFAULT_CAPACITY))

    torch.utils.rename_privateuse1_backend("sim")
    native.library().sim_start(reports.listener, device_count, own_device, capacity)
    atexit.register(native.library().sim_stop_reports)
    torch._register_device_module("sim", device_module)
    torch.utils.generate_methods_for_privateuse1_backend()
    # torch lets `.data =` move a tensor between the CPU and CUDA, but not PrivateUse1. Without this, `module.to()`
    # would replace the parameters and untie embeddings.
    torch.library.impl(
        "aten::_has_compatible_shallow_copy_type", ["PrivateUse1", "AutogradPrivateUse1"], _can_swap_data
    )


def _can_swap_data(tensor, other):
    return {tensor.device.type, other.device.type} <= {"cpu", "sim"}
