"""Find the weights in which a mixture of experts stacks one matrix for each expert."""

from torch import nn


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """The stacked weights by name. They are parameters of the experts' module, and belong to no linear layer."""
    found = {}
    for name, parameter in model.named_parameters():
        shape = getattr(parameter, "ds_shape", parameter.shape)
        if len(shape) == 3 and ("expert" in name or "moe" in name):
            found[name] = parameter
    return found
