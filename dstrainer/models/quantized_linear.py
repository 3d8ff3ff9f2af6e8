"""Frozen linear layers in 8 or 4 bits, for the video models. They need no arithmetic in those types."""

import math
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.tensors.quantized import QuantizedWeight, mark_layer

# The 4-bit elements that share a scale. In fp8 a row does.
NF4_BLOCK = 64
_FP8 = torch.float8_e4m3fn
_IN_A_BLOCK = re.compile(r"(^|\.)(\w*blocks?|layers)\.\d+\.")


class QuantizedLinear(nn.Linear):
    """Takes the place and the bias of a plain layer. Its `weight` is yet to be filled with `packed`.

    That weight is the bytes of the codes, and then those of their fp32 scales. So ZeRO-3 shards it as any other, and no
    cast of a model touches it. It is int8, the only type that T5 does not cast its activations to.
    """

    def __init__(self, plain: Any, kind: str, device: torch.device) -> None:
        # nn.Linear's own would make a plain weight.
        nn.Module.__init__(self)
        self.in_features = plain.in_features
        self.out_features = plain.out_features
        self.kind = kind
        described = _describe(plain, kind)
        mark_layer(self, described)
        self.weight = nn.Parameter(torch.empty(described.nbytes, dtype=torch.int8, device=device), requires_grad=False)
        self.bias = plain.bias

    def packed(self, matrix: Tensor) -> Tensor:
        """The `weight` that stands for this matrix."""
        matrix = matrix.detach().to(self.weight.device)
        codes, scales = _to_fp8(matrix) if self.kind == "fp8" else _to_nf4(matrix)
        return torch.cat([codes.flatten().view(torch.int8), scales.flatten().view(torch.int8)])

    def widened(self, dtype: torch.dtype) -> Tensor:
        """The matrix that the layer multiplies by."""
        shape = (self.out_features, self.in_features)
        codes, scales = self.weight.detach().split(_byte_counts(shape, self.kind))
        scales = scales.view(torch.float32)
        if self.kind == "fp8":
            return codes.view(_FP8).view(shape).to(dtype).mul_(scales[:, None])
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState(scales, torch.Size(shape), blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(codes.view(torch.uint8)[:, None], state)

    # Triton has no fp8 type on cards without that arithmetic.
    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self.bias, self)


class _Product(torch.autograd.Function):
    """Widens the weight again for the backward pass, where autograd would keep it."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        return nn.functional.linear(x, layer.widened(x.dtype), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        of_input = None
        of_bias = None
        if context.needs_input_grad[0]:
            of_input = gradient @ context.layer.widened(gradient.dtype)
        if context.needs_input_grad[1]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return of_input, of_bias, None


def quantizable_layers(model: nn.Module, except_for: Collection[str] = ()) -> list[str]:
    """The names of the linear layers in the model's blocks, without those of norms and of the weights `except_for`."""
    names = []
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or not _IN_A_BLOCK.search(name) or "norm" in name:
            continue
        if module.weight.numel() % NF4_BLOCK == 0 and f"{name}.weight" not in except_for:
            names.append(name)
    return names


def mark_quantizable(model: nn.Module, kind: str, except_for: Collection[str] = ()) -> None:
    """Mark the layers that loading would quantize. They stay plain, so that a plan can trace them."""
    for name in quantizable_layers(model, except_for):
        layer = model.get_submodule(name)
        mark_layer(layer, _describe(layer, kind))


def quantize_loaded(model: nn.Module, kind: str, device: torch.device) -> None:
    """Quantize a model that is in host memory, one layer at a time on the device."""
    for name in quantizable_layers(model):
        plain: Any = model.get_submodule(name)
        layer = QuantizedLinear(plain, kind, device)
        layer.weight.copy_(layer.packed(plain.weight))
        model.set_submodule(name, layer)
    release_files(model)


def release_files(model: nn.Module) -> None:
    """Copy the host tensors that stayed plain. As views of the files, they keep all that has been read resident."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and tensor.is_floating_point():
            tensor.data = tensor.data.clone()


def _describe(layer: Any, kind: str) -> QuantizedWeight:
    shape = (layer.out_features, layer.in_features)
    return QuantizedWeight(shape, sum(_byte_counts(shape, kind)))


def _byte_counts(shape: tuple[int, int], kind: str) -> list[int]:
    """Those of the codes and of the scales."""
    numel = math.prod(shape)
    if kind == "fp8":
        return [numel, torch.float32.itemsize * shape[0]]
    return [numel // 2, torch.float32.itemsize * numel // NF4_BLOCK]


def _to_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    # A file may have it in fp8 already, which has no arithmetic.
    weight = weight.float()
    largest = weight.abs().amax(dim=1, keepdim=True)
    # A row of zeros must not be divided by zero.
    scales = (largest / torch.finfo(_FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
    return (weight / scales).to(_FP8), scales


def _to_nf4(weight: Tensor) -> tuple[Tensor, Tensor]:
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.float(), blocksize=NF4_BLOCK, quant_type="nf4")
    return codes, state.absmax
