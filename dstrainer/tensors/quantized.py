"""The mark by which a loader tells the engine and the plan that a network's weights come quantized.

A marked layer's weight is in no checkpoint. Its bytes mean nothing without its scales, and the loader makes both again
at each start.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from dstrainer.errors import UserError

_MARK = "dstrainer_quantized"
_UNSHARDABLE = "dstrainer_unshardable"

ZERO3_REFUSAL = (
    "ZeRO-3 cannot load a quantized model into shards. Use --deepspeed zero2 or zero2_offload, which keep it whole on "
    "each rank; or give the model's 16-bit weights, without --task.quantize."
)


@dataclass(frozen=True)
class QuantizedWeight:
    # That of the matrix, which the packed tensor need not have.
    shape: tuple[int, ...]
    # With the scales.
    nbytes: int


def mark_quantized(network: nn.Module, layers: Mapping[str, QuantizedWeight]) -> None:
    """Mark a network that transformers has quantized, or dequantized to no such layers. Neither can be sharded."""
    setattr(network, _UNSHARDABLE, True)
    for name, weight in layers.items():
        mark_layer(network.get_submodule(name), weight)


def mark_layer(layer: nn.Module, weight: QuantizedWeight) -> None:
    """Note that the layer keeps its `weight` quantized."""
    setattr(layer, _MARK, weight)


def quantized_weights(root: nn.Module) -> dict[nn.Parameter, QuantizedWeight]:
    weights = {}
    for module in root.modules():
        if weight := vars(module).get(_MARK):
            weights[module.get_parameter("weight")] = weight
    return weights


def can_shard(networks: Iterable[nn.Module]) -> bool:
    """Whether ZeRO-3 can load the networks."""
    return not any(_UNSHARDABLE in vars(module) for module in nn.ModuleList(networks).modules())


def require_layout_for(networks: Iterable[nn.Module], stage: int) -> None:
    if stage == 3 and not can_shard(networks):
        raise UserError(ZERO3_REFUSAL)
