"""Stand-ins for a GPU's matrix products, which a CPU without bf16 would take far longer for than for the update."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from dstrainer import Callback, Trainer


class _Product(torch.autograd.Function):
    """Reads one row of the weight, and gives all of it a gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.shapes = (inputs.shape, weight.shape)
        return (inputs @ weight[0])[..., None].repeat(1, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(gradient.new_full(shape, 1e-3) for shape in ctx.shapes)


def _forward(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return _Product.apply(inputs, layer.weight)


def make_cheap(model: nn.Module) -> None:
    """The linear layers allocate the outputs and gradients of real ones, and compute next to nothing."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = partial(_forward, layer)


@dataclass
class CheapPasses(Callback):
    """With `idle_seconds`, each layer's forward also leaves the cores idle for its share of them."""

    idle_seconds: float = 0.0

    def on_start(self, trainer: Trainer) -> None:
        model: Any = trainer.networks["model"]
        make_cheap(model)
        layers = model.model.layers
        for layer in layers if self.idle_seconds else ():
            layer.register_forward_pre_hook(lambda *_: time.sleep(self.idle_seconds / len(layers)))


OPTION = "--callbacks+=cheap_passes.CheapPasses"
