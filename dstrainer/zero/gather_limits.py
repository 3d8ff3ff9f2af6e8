"""How many gathered parameters ZeRO-3 may hold. By default DeepSpeed gathers 1B ahead, and keeps as many."""

from collections.abc import Collection

from torch import nn

LIVE = "max_live_parameters"
REUSE = "max_reuse_distance"

# Enough to hide the gathering of small layers.
_USUAL_LIVE = 64_000_000
# The rest of the device's free memory is for activations and gradients.
_SHARE_OF_FREE_MEMORY = 0.25


def choose_limits(layer: int, element_bytes: int, free_bytes: int | None) -> dict[str, int]:
    """The limits for a model whose largest recomputed layer has `layer` parameters. `free_bytes` is None if unlimited.

    A layer is recomputed forwards and differentiated backwards, so its first parameter is needed again two layers'
    worth later. Holding two layers also lets the next one be gathered meanwhile.
    """
    live = max(_USUAL_LIVE, 2 * layer)
    if free_bytes is not None:
        live = min(live, int(_SHARE_OF_FREE_MEMORY * free_bytes / element_bytes))
    return {LIVE: live, REUSE: 2 * layer if layer <= live else 0}


def largest_layer(root: nn.Module, recomputed_classes: Collection[str]) -> int:
    """The most parameters in one recomputed module: one of a named class, or else a block of a list."""
    layers = [module for module in root.modules() if type(module).__name__ in recomputed_classes]
    for module in root.modules():
        if isinstance(module, nn.ModuleList):
            layers.extend(module)
    return max((_parameter_count(layer) for layer in layers if layer is not None), default=0)


def _parameter_count(module: nn.Module) -> int:
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in module.parameters())
