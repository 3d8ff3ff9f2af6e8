"""bitsandbytes' optimizers on the device: the CPU's kernels, so that bits can be compared, and CUDA's syncs."""

import torch

from simulated_device import native


def _with_cpu_kernel(operator):
    def on_host(argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        if argument.device.type != "sim":
            raise RuntimeError(f"All input tensors need to be on the same GPU, but found one on {argument.device}")
        return native.host_alias(argument, is_write=True)

    def kernel(*arguments, **keywords):
        keywords = {name: on_host(argument) for name, argument in keywords.items()}
        return operator(*map(on_host, arguments), **keywords)

    return kernel


def _sync_gpu(tensor):
    if tensor.device.type == "sim":
        torch.accelerator.synchronize()


def register():
    from bitsandbytes.optim import optimizer

    optimizer.sync_gpu = _sync_gpu
    for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise"):
        operator = getattr(torch.ops.bitsandbytes, name).default
        torch.library.impl(f"bitsandbytes::{name}", "PrivateUse1", _with_cpu_kernel(operator))
