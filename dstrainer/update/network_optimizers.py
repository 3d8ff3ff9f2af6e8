"""An optimizer and a clipping threshold for each trained network."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from dstrainer.config.resolved import ResolvedConfig
from dstrainer.optim.moments import Encoding
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.keys import split_key
from dstrainer.update.clipping import clip_factor
from dstrainer.update.fragment_optimizer import FragmentOptimizer
from dstrainer.update.gradients import Gradients
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.param_groups import GroupSettings
from dstrainer.update.state_store import StateStore

# Bounds the fp32 copy of a 16-bit gradient, and the rounding of a long sum.
_NORM_WINDOW = 1 << 20


class NetworkOptimizers:
    """Gives each fragment the `moments` of the optimizer of the network that owns its parameter.

    `shapes` lists the trained parameters. One that several networks share belongs to the network in its key.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        fragments: Sequence[Fragment],
        shapes: Mapping[str, tuple[int, ...]],
        groups: Mapping[str, GroupSettings],
        store: StateStore,
        *,
        offloaded: bool,
    ) -> None:
        self._config = config
        self._owners = {key: split_key(key)[0] for key in shapes}
        # How often each parameter has been updated, and how its state is stored.
        self.steps = dict.fromkeys(shapes, 0)
        self.encodings: dict[str, Encoding] = {}
        self.of_network: dict[str, FragmentOptimizer] = {}
        for network in self.owners_of(shapes):
            own_shapes = {key: shape for key, shape in shapes.items() if self._owners[key] == network}
            optimizer = FragmentOptimizer(config.of_network(network).optimizer, own_shapes, groups, offloaded=offloaded)
            self.of_network[network] = optimizer
            self.encodings |= optimizer.encodings
        for fragment in fragments:
            backend = self.of_network[self._owners[fragment.key]].backend
            fragment.moments = store.place_moments(backend.new_moments(fragment, shapes[fragment.key]), fragment)

    def describe(self) -> str:
        """A few words for the start-up summary."""
        described = {network: optimizer.backend.describe() for network, optimizer in self.of_network.items()}
        kinds = set(described.values())
        if len(kinds) == 1:
            return kinds.pop()
        return "; ".join(f"{network}: {description}" for network, description in described.items())

    def owners_of(self, keys: Collection[str]) -> list[str]:
        """The networks that own these parameters, in the task's order."""
        owners = [network for key, network in self._owners.items() if key in keys]
        return list(dict.fromkeys(owners))

    def set_rates(self, rates: Rates) -> None:
        for network, optimizer in self.of_network.items():
            optimizer.set_rates(rates.of(network))

    def clipped_together(self, networks: Iterable[str]) -> list[list[str]]:
        """The sets that share a norm: one for each network with its own max_grad_norm, and one for the rest."""
        sets: dict[str | None, list[str]] = defaultdict(list)
        for network in networks:
            own = self._config.networks.get(network)
            is_alone = own is not None and own.max_grad_norm is not None
            sets[network if is_alone else None].append(network)
        return list(sets.values())

    def clip_factor(self, network: str, norm: float, steps_done: int) -> float:
        threshold = self._config.of_network(network).max_grad_norm
        return clip_factor(norm, threshold, self._config.clip_guard, steps_done)

    def squared_norms(self, gradients: Gradients) -> dict[str, float]:
        """This rank's part of the squared norm of each network's gradient."""
        squares = {}
        for network, own in self._by_network(gradients).items():
            of_fragments = [_squared_norm(gradient) for fragment, gradient in own if fragment.primary]
            # Read together, since each read waits for the device.
            squares[network] = math.fsum(torch.stack(of_fragments).tolist()) if of_fragments else 0.0
        return squares

    def _by_network(self, gradients: Gradients) -> dict[str, list[tuple[Fragment, torch.Tensor]]]:
        grouped = defaultdict(list)
        for fragment, gradient in gradients:
            grouped[self._owners[fragment.key]].append((fragment, gradient))
        return grouped


def _squared_norm(flat: torch.Tensor) -> torch.Tensor:
    total = flat.new_zeros((), dtype=torch.float64)
    for window in flat.split(_NORM_WINDOW):
        total += window.float().square().sum()
    return total
