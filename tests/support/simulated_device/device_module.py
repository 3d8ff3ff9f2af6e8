"""`torch.sim`: the part of `torch.cuda` that torch, DeepSpeed and transformers use."""

import contextlib
from types import SimpleNamespace

import torch
from torch import accelerator

from simulated_device import native

_initialized = True

current_device = accelerator.current_device_index
set_device = accelerator.set_device_index
current_stream = accelerator.current_stream
set_stream = accelerator.set_stream
synchronize = accelerator.synchronize

empty_cache = accelerator.empty_cache
mem_get_info = accelerator.get_memory_info
memory_stats = accelerator.memory_stats
memory_allocated = accelerator.memory_allocated
memory_reserved = accelerator.memory_reserved
max_memory_allocated = accelerator.max_memory_allocated
max_memory_reserved = accelerator.max_memory_reserved
reset_peak_memory_stats = accelerator.reset_peak_memory_stats
reset_max_memory_allocated = accelerator.reset_peak_memory_stats


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without this, torch 2.11 takes the device for unused, and skips `synchronize`."""


def _is_in_bad_fork():
    return False


def _lazy_call(function):
    function()


def device_count():
    return native.library().sim_device_count()


def device(which):
    if isinstance(which, str | torch.device):
        which = torch.device(which).index
    return accelerator.device_index(which)


def get_device_name(device=None):
    return "simulated device"


def get_device_properties(device=None):
    return SimpleNamespace(name=get_device_name(), total_memory=mem_get_info()[1])


def get_device_capability(device=None):
    """DeepSpeed wants 7 for fp16, and from 8 on it uses Triton."""
    return 7, 0


def is_bf16_supported(including_emulation=True):
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_current_stream_capturing():
    return False


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return torch.Stream(device or "sim", priority=priority)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "sim", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(stream or current_stream())

    def wait(self, stream=None):
        super().wait(stream or current_stream())


def stream_with_id(stream_id):
    current = current_stream()
    return torch.Stream(stream_id=stream_id, device_index=current.device_index, device_type=current.device_type)


def default_stream(device=None):
    return stream_with_id(0)


@contextlib.contextmanager
def stream(chosen):
    previous = current_stream()
    set_stream(chosen or previous)
    try:
        yield
    finally:
        set_stream(previous)


def manual_seed(seed):
    native.library().sim_manual_seed(seed)


manual_seed_all = manual_seed


def initial_seed():
    return native.library().sim_initial_seed()


def get_rng_state(device=None):
    return torch.ops.simulated_device.get_rng_state()


def set_rng_state(state, device=None):
    torch.ops.simulated_device.set_rng_state(state)


class _Runtime:
    def cudaHostRegister(self, address, size, flags):
        return native.library().sim_host_register(address, size)

    def cudaHostUnregister(self, address):
        return native.library().sim_host_unregister(address)


def cudart():
    return _Runtime()


_ERRORS = {
    1: "invalid argument",
    712: "part or all of the requested memory range is already mapped",
    713: "pointer does not correspond to a registered memory region",
}


def check_error(status):
    if status:
        raise RuntimeError(f"{_ERRORS[status]} ({status})")
