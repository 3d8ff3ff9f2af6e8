"""Put networks into eval mode for a while."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def in_eval_mode(networks: Iterable[nn.Module], except_for: Collection[nn.Module] = ()) -> Iterator[None]:
    """A block after which every module is in the mode that it had, whether or not that is its parent's."""
    # A module that has two parents is listed after each.
    modules = [module for network in networks for _, module in network.named_modules(remove_duplicate=False)]
    before = [(module, module.training) for module in modules]
    _set_modes((module, training and module in except_for) for module, training in before)
    try:
        yield
    finally:
        _set_modes(before)


def _set_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """Parents come first, since they set their children's modes too."""
    for module, training in modes:
        if module.training != training:
            # Not by the flag: a model may do more here, such as swapping in kernels that have no backward pass.
            module.train(training)
