"""Parameters that are in no checkpoint, and that the task builds again at each start."""

from torch import nn

from dstrainer.tensors.quantized import quantized_weights

_MARK = "dstrainer_unsaved"


def mark_unsaved(network: nn.Module) -> None:
    """For a frozen network that no loss depends on. A resume may then add, replace or drop it."""
    setattr(network, _MARK, True)


def unsaved_parameters(root: nn.Module) -> set[nn.Parameter]:
    """Those of the marked networks, and all quantized weights."""
    parameters = set(quantized_weights(root))
    for module in root.modules():
        if _MARK in vars(module):
            parameters.update(module.parameters())
    return parameters
