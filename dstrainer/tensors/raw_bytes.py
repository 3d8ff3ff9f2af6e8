"""A tensor as the bytes that a file stores."""

import torch


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous host tensor. Writing to it changes the tensor."""
    if not tensor.is_contiguous():
        raise ValueError("Only a contiguous tensor is one run of bytes")
    # A contiguous tensor of one element may have any stride, which the change of dtype would refuse.
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
