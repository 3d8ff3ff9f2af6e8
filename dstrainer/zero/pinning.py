"""Page-locked host memory at its exact size.

torch's allocator rounds a pinned block up to a power of two, and keeps it once it is freed. So we map pages ourselves,
and register them with the device's runtime.
"""

import mmap
import weakref

import torch
from deepspeed.accelerator import get_accelerator

from dstrainer.errors import UserError
from dstrainer.zero import accelerator


class PinnedMemory:
    """Allocates host tensors, which stay pinned until `release`. Where the host is the device, nothing is pinned."""

    def __init__(self) -> None:
        self._registered: list[torch.Tensor] = []
        # Also when this object is dropped: pages that are unmapped while registered would be used for the next owner.
        self.release = weakref.finalize(self, _unregister, self._registered)
        # At exit the device's runtime may be gone already.
        self.release.atexit = False

    def zeros(self, length: int, dtype: torch.dtype, *, pinned: bool = True) -> torch.Tensor:
        """A flat host tensor of zeros."""
        if not length:
            return torch.zeros(0, dtype=dtype)
        # Pages of its own, since the runtime refuses to register one twice.
        pages = mmap.mmap(-1, length * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        tensor = torch.frombuffer(pages, dtype=dtype)
        if not pinned or accelerator.device().type == "cpu":
            return tensor
        # After a fork, a write would move this process to a copy of the page, which the device does not see.
        pages.madvise(mmap.MADV_DONTFORK)
        if not _register(tensor):
            return tensor.pin_memory()
        self._registered.append(tensor)
        return tensor

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A pinned copy of the tensor."""
        return self.zeros(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor)


def _register(tensor: torch.Tensor) -> bool:
    """Pin the tensor's pages in place. Return False on an accelerator that can pin only through torch."""
    try:
        return bool(get_accelerator().register_host_memory(tensor.data_ptr(), tensor.nbytes))
    except RuntimeError as error:
        raise UserError(
            f"Cannot pin {tensor.nbytes / 2**30:.2f} GiB of host memory: {error}. Free some memory, or set "
            '"pin_memory": false in the offload blocks of the DeepSpeed config, which makes steps slower.'
        ) from None


def _unregister(tensors: list[torch.Tensor]) -> None:
    if tensors:
        torch.accelerator.synchronize()
    while tensors:
        get_accelerator().unregister_host_memory(tensors[-1].data_ptr())
        tensors.pop()
