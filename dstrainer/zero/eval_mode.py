"""Put networks into eval mode for a while."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def in_eval_mode(networks: Iterable[nn.Module], except_for: Collection[nn.Module] = ()) -> Iterator[None]:
    """Run the block with the networks' modules in eval mode, but for those in `except_for`.

    Afterwards every module is in the mode that it had, whether or not that is its parent's.
    """
    before = []
    for network in networks:
        # A module that has two parents is listed after each.
        for _, module in network.named_modules(remove_duplicate=False):
            before.append((module, module.training))
    _set_modes((module, training and module in except_for) for module, training in before)
    try:
        yield
    finally:
        _set_modes(before)


def _set_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """Set each module's training mode. List parents first, since they set their children's modes too."""
    for module, training in modes:
        if module.training != training:
            # Not by the flag: a model may do more here, such as swapping in kernels that have no backward pass.
            module.train(training)
