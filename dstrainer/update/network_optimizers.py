"""An optimizer and a clipping threshold for each trained network."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from dstrainer.config import TrainConfig
from dstrainer.tensors.fragment import Fragment
from dstrainer.update.clipping import clip_factor
from dstrainer.update.fragment_optimizer import FragmentOptimizer
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.param_groups import GroupSettings

Gradients = Iterable[tuple[Fragment, torch.Tensor]]

# Bounds the fp32 copy of a 16-bit gradient, and the rounding of a long sum.
_NORM_WINDOW = 1 << 20


class NetworkOptimizers:
    """`owners` gives each trained parameter's network: of those that share it, the first."""

    def __init__(
        self,
        config: TrainConfig,
        fragments: Sequence[Fragment],
        shapes: Mapping[str, tuple[int, ...]],
        owners: Mapping[str, str],
        groups: Mapping[str, GroupSettings],
        *,
        offloaded: bool,
    ) -> None:
        self._config, self.owners = config, owners
        self.steps = dict.fromkeys(shapes, 0)
        self._of_network = {
            network: FragmentOptimizer(
                config.of_network(network).optimizer,
                [fragment for fragment in fragments if owners[fragment.key] == network],
                {key: shape for key, shape in shapes.items() if owners[key] == network},
                groups,
                offloaded=offloaded,
                steps=self.steps,
            )
            for network in dict.fromkeys(owners.values())
        }
        self.encodings = {key: each for one in self._of_network.values() for key, each in one.encodings.items()}

    @property
    def description(self) -> str:
        described = {network: optimizer.description for network, optimizer in self._of_network.items()}
        if len(kinds := set(described.values())) == 1:
            return kinds.pop()
        return "; ".join(f"{network}: {description}" for network, description in described.items())

    def set_rates(self, rates: Rates) -> None:
        for network, optimizer in self._of_network.items():
            optimizer.set_rates(rates.of(network))

    def clipped_together(self, networks: Iterable[str]) -> list[list[str]]:
        sets = defaultdict(list)
        for network in networks:
            own = self._config.networks.get(network)
            sets[network if own and own.max_grad_norm is not None else None].append(network)
        return list(sets.values())

    def clip_factor(self, network: str, norm: float, steps_done: int) -> float:
        threshold = self._config.of_network(network).max_grad_norm or 0.0
        return clip_factor(norm, threshold, self._config.clip_guard, steps_done)

    def squared_norms(self, gradients: Gradients) -> dict[str, float]:
        """This rank's part of each network's."""
        squares = {}
        for network, own in self._by_network(gradients).items():
            of_fragments = [_squared_norm(gradient) for fragment, gradient in own if fragment.primary]
            # Read together, since each read waits for the device.
            squares[network] = math.fsum(torch.stack(of_fragments).tolist()) if of_fragments else 0.0
        return squares

    def update(self, gradients: Gradients, scales: Mapping[str, float], *, write_weights: bool) -> None:
        for network, own in self._by_network(gradients).items():
            self._of_network[network].update(own, scales[network], write_weights=write_weights)

    def _by_network(self, gradients: Gradients) -> dict[str, list[tuple[Fragment, torch.Tensor]]]:
        grouped = defaultdict(list)
        for fragment, gradient in gradients:
            grouped[self.owners[fragment.key]].append((fragment, gradient))
        return grouped


def _squared_norm(flat: torch.Tensor) -> torch.Tensor:
    total = flat.new_zeros((), dtype=torch.float64)
    for window in flat.split(_NORM_WINDOW):
        total += window.float().square().sum()
    return total
