"""The backend `simccl`: gloo underneath, with NCCL's rules for devices and streams."""

import os
from types import SimpleNamespace

import torch
import torch.distributed as dist

from simulated_device import device_module, native, reports

BACKEND = "simccl"


class Work(dist.Work):
    """As with NCCL, `wait` makes the current stream wait, and not the host."""

    def __init__(self):
        super().__init__()
        self._ended = device_module.Event()
        self._ended.record()

    def wait(self, timeout=None):
        self._ended.wait()
        return True

    def is_completed(self):
        return self._ended.query()


def _on_host(argument, is_output):
    if isinstance(argument, list):
        return [_on_host(element, is_output) for element in argument]
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.device.type != "sim":
        raise RuntimeError(f"No backend type associated with device type {argument.device.type}")
    if not argument.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if argument.device.index != device_module.current_device():
        raise RuntimeError(f"A collective got a tensor on {argument.device}, which is not this rank's device")
    stream = device_module.current_stream()
    if stream == _collective_stream():
        # NCCL's process group keeps the tensors of an asynchronous collective alive until it ends.
        argument.record_stream(stream)
    return native.host_alias(argument, is_write=is_output, is_collective=True)


def _size(output):
    if isinstance(output, list):
        return sum(_size(element) for element in output)
    return output.nbytes


def _collective_stream():
    return device_module.stream_with_id(native.library().sim_collective_stream())


def _collective(name, gloo_method):
    def method(self, output, *arguments):
        stream = device_module.current_stream()
        if getattr(arguments[-1], "asyncOp", True):
            _collective_stream().wait_stream(stream)
            stream = _collective_stream()
        with device_module.stream(stream):
            host_output = _on_host(output, is_output=True)
            host_arguments = _on_host(list(arguments), is_output=False)
            reports.count(f"collective {name}", _size(output))
            getattr(self._gloo, gloo_method)(host_output, *host_arguments).wait()
            return Work()

    return method


class ProcessGroup(dist.ProcessGroup):
    _device_types = property(lambda self: [torch.device("sim")])

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._name = ""

    def getBackendName(self):
        return BACKEND

    def getGroupName(self):
        return self._name

    def setGroupName(self, name):
        self._name = name

    def _get_backend(self, device):
        """torch calls this when it is given a `device_id`, which it has bound only to a group that it then drops."""
        if device.index is not None:
            self.bound_device_id = device
        return SimpleNamespace(supports_splitting=False)

    def barrier(self, opts=None):
        reports.count("collective barrier", 0)
        self._gloo.barrier().wait()
        device_module.current_stream().synchronize()
        return Work()

    allreduce = _collective("allreduce", "allreduce")
    allreduce_coalesced = _collective("allreduce_coalesced", "allreduce_coalesced")
    broadcast = _collective("broadcast", "broadcast")
    reduce = _collective("reduce", "reduce")
    allgather = _collective("allgather", "allgather")
    reduce_scatter = _collective("reduce_scatter", "reduce_scatter")
    all_gather_single = _collective("all_gather_single", "_allgather_base")
    reduce_scatter_single = _collective("reduce_scatter_single", "_reduce_scatter_base")
    # Their names in torch 2.11.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single


def register():
    # The flight recorder of newer versions of torch cannot attach to a group that is written in Python.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    dist.Backend.register_backend(BACKEND, ProcessGroup, devices=["sim"])
    # A gloo group inherits the default group's `device_id`, so gloo must list this device, as it lists CUDA.
    dist.Backend.backend_capability["gloo"].append("sim")
