"""Turn a reduced gradient into new master weights: measure it, clip it, and run the optimizers."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from dstrainer.config.resolved import ResolvedConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.tensors.info import TensorInfo
from dstrainer.update.barrier import StateBarrier
from dstrainer.update.ema import make_ema
from dstrainer.update.gradients import Gradients, GradientSource, ReducedGradients
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.network_optimizers import NetworkOptimizers
from dstrainer.update.param_groups import GroupSettings

_PEER_TIMEOUT_SECONDS = 10.0


@dataclass(frozen=True)
class UpdateRequest:
    """Everything that one update depends on, apart from the gradient."""

    # The parameters to update. The others keep their masters and optimizer state.
    keys: Collection[str]
    rates: Rates
    steps_done: int


@dataclass
class UpdateResult:
    applied: bool = False
    # Before clipping. Infinite if the update was skipped.
    grad_norm: float = math.inf
    # For each network that was updated, the norm by which it was clipped.
    norms: dict[str, float] = field(default_factory=dict)


class Updater:
    """Owns the training state: the masters, their optimizer state and their EMA. All ranks make the same calls.

    Anything else that reads or writes that state waits at `barrier` first.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        source: GradientSource,
        tensors: Mapping[str, TensorInfo],
        groups: Mapping[str, GroupSettings],
        world: HostGroup,
        *,
        offloaded: bool,
    ) -> None:
        self._source = source
        self._world = world
        shapes = {key: info.shape for key, info in tensors.items() if info.role == "trained"}
        self.optimizers = NetworkOptimizers(config, source.trained, shapes, groups, offloaded=offloaded)
        self.ema = make_ema(config, source.trained, world)
        self.barrier = StateBarrier()

    def update(self, request: UpdateRequest) -> UpdateResult:
        """Apply the gradient that the source has accumulated, unless it is not finite."""
        self.barrier.wait()
        self.optimizers.set_rates(request.rates)
        result = UpdateResult()

        def apply(gradients: ReducedGradients) -> None:
            # Only at the first part: the gradient is whole then.
            if not result.norms:
                result.grad_norm = gradients.scaled_norm / gradients.loss_scale
                result.norms = self._clipping_norms(gradients, request.keys)
            scales = {}
            for network, norm in result.norms.items():
                scales[network] = self.optimizers.clip_factor(network, norm, request.steps_done) / gradients.loss_scale
            ready = _only(request.keys, gradients.ready)
            self.optimizers.update(ready, scales, write_weights=gradients.write_weights)

        result.applied = self._source.step(apply, request.rates.lr)
        if result.applied:
            for key in request.keys:
                self.optimizers.steps[key] += 1
        return result

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """A block in which the networks compute with the EMA weights."""
        if self.ema is None:
            raise UserError("This run keeps no EMA weights: set --ema.decay.")
        self.barrier.wait()
        fragments = self._source.trained
        # The masters restore the weights afterwards. A master that is itself the weight needs a copy.
        masters = [each.master.to("cpu", copy=True) if each.weight_is_master else each.master for each in fragments]
        completed = False
        try:
            self.ema.write_to_weights()
            self._source.publish_weights()
            yield
            completed = True
        finally:
            for fragment, master in zip(fragments, masters, strict=True):
                fragment.weight.copy_(master)
            # An error on this rank alone leaves the others in some other collective.
            if completed or self._world.all_arrive_within(_PEER_TIMEOUT_SECONDS):
                self._source.publish_weights()

    def with_optimizer_state(self, tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        """The descriptions, with each trained parameter's state encoding and number of updates."""
        described = dict(tensors)
        for key, encoding in self.optimizers.encodings.items():
            described[key] = replace(tensors[key], encoding=encoding, optimizer_step=self.optimizers.steps[key])
        return described

    def _clipping_norms(self, gradients: ReducedGradients, keys: Collection[str]) -> dict[str, float]:
        """For each network that owns one of the parameters, the norm of all that is clipped together with it."""
        networks = self.optimizers.owners_of(keys)
        sets = self.optimizers.clipped_together(networks)
        if len(sets) == 1:
            # The other networks' gradients are zero, so the source has measured this already.
            return dict.fromkeys(networks, gradients.scaled_norm / gradients.loss_scale)
        of_ranks = self._world.all_gather(self.optimizers.squared_norms(_only(keys, gradients.whole)))
        norms: dict[str, float] = {}
        for together in sets:
            squares = [of_rank.get(network, 0.0) for of_rank in of_ranks for network in together]
            norms |= dict.fromkeys(together, math.fsum(squares) ** 0.5 / gradients.loss_scale)
        return norms


def _only(keys: Collection[str], gradients: Gradients) -> Gradients:
    return [(fragment, gradient) for fragment, gradient in gradients if fragment.key in keys]
