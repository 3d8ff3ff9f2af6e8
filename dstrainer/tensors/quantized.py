"""The mark by which a loader tells the engine and the plan that a network's weights come quantized.

A marked layer's weight is in no checkpoint. Its bytes mean nothing without scales that are no tensors of the module,
and the loader makes both again at each start.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from dstrainer.errors import UserError

_MARK = "dstrainer_quantized"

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
    """Note which layers keep their `weight` quantized. There are none if loading has dequantized the network."""
    setattr(network, _MARK, None)
    for name, weight in layers.items():
        setattr(network.get_submodule(name), _MARK, weight)


def quantized_weights(root: nn.Module) -> dict[nn.Parameter, QuantizedWeight]:
    weights = {}
    for module in root.modules():
        if weight := vars(module).get(_MARK):
            weights[module.get_parameter("weight")] = weight
    return weights


def can_shard(networks: Iterable[nn.Module]) -> bool:
    """Whether ZeRO-3 can load the networks."""
    return not any(_MARK in vars(module) for module in nn.ModuleList(networks).modules())


def require_layout_for(networks: Iterable[nn.Module], stage: int) -> None:
    if stage == 3 and not can_shard(networks):
        raise UserError(ZERO3_REFUSAL)
