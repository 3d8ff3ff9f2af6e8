"""Turn a reduced gradient into new master weights: measure it, clip it, and run the optimizers."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from dstrainer.config.resolved import ResolvedConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.info import TensorInfo
from dstrainer.update.barrier import StateBarrier
from dstrainer.update.ema import make_ema
from dstrainer.update.gradients import Gradients, GradientSource, ReducedGradients
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.network_optimizers import NetworkOptimizers
from dstrainer.update.options import UpdateOptions
from dstrainer.update.overlap import Overlap
from dstrainer.update.param_groups import GroupSettings
from dstrainer.update.state_store import StateStore
from dstrainer.update.weight_swap import weights_restored
from dstrainer.update.window_update import WindowUpdate
from dstrainer.update.windows import window_length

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
        options: UpdateOptions,
    ) -> None:
        self._source = source
        self._world = world
        self._window = window_length(source.trained) if options.streams else None
        self._has_ema_weights = False
        # From a step's first backward pass until its update.
        self._is_accumulating = False
        shapes = {key: info.shape for key, info in tensors.items() if info.role == "trained"}
        with world.sharing_errors():
            self.store = StateStore(options)
        # In this order, so that with a budget the EMA goes to the disk first, and the masters last.
        self.store.place_masters(source.trained)
        self.optimizers = NetworkOptimizers(
            config, source.trained, shapes, groups, self.store, offloaded=options.offloaded
        )
        # The worker's own group, since a group is not thread-safe.
        self._ema_group = HostGroup() if options.overlaps and config.has_ema else None
        self.ema = make_ema(config, source.trained, self.store, self._ema_group or world)
        with world.sharing_errors():
            self.store.fill(source.trained)
        self.overlap = Overlap(source) if options.overlaps else None
        self.barrier = StateBarrier(self.overlap.worker if self.overlap else None)

    def update(self, request: UpdateRequest) -> UpdateResult:
        """Apply the gradient that the source has accumulated, unless it is not finite.

        An overlapped update has only begun when this returns. Its norm and its clipping are final by then.
        """
        self.barrier.wait()
        self.optimizers.set_rates(request.rates)
        steps = dict(self.optimizers.steps)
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
            update = WindowUpdate(ready, self.optimizers.of_network, scales, steps, self._window)
            if self.overlap:
                self.overlap.start(update)
            else:
                update.run()

        result.applied = self._source.step(apply, request.rates.lr)
        self._is_accumulating = False
        if result.applied and self.overlap:
            self.overlap.note_published()
        if result.applied:
            for key in request.keys:
                self.optimizers.steps[key] += 1
        return result

    def update_ema(self, networks: Collection[str]) -> None:
        """Call after these networks' update has been applied."""
        if self.ema and self.overlap:
            self.overlap.worker.submit("ema", partial(self.ema.count_update, networks))
        elif self.ema:
            self.ema.count_update(networks)

    def begin_backward(self) -> None:
        """Wait until the last update has let go of the gradient buffer."""
        self._is_accumulating = True
        if self.overlap:
            self.overlap.wait_for_weights()

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """A block in which the networks compute with the EMA weights."""
        if self.ema is None:
            raise UserError("This run keeps no EMA weights: set --ema.decay.")
        if self._has_ema_weights:
            # A second swap would take the EMA weights for the ones to restore.
            yield
            return
        self.barrier.wait()
        completed = False
        restored = weights_restored(self._source.trained, is_gradient_buffer_idle=not self._is_accumulating)
        try:
            with self._source.gradient_buffer_lent(), restored:
                self._has_ema_weights = True
                self.ema.write_to_weights()
                self._source.publish_weights()
                yield
            completed = True
        finally:
            self._has_ema_weights = False
            # An error on this rank alone leaves the others in some other collective.
            if completed or self._world.all_arrive_within(_PEER_TIMEOUT_SECONDS):
                self._source.publish_weights()

    def close(self) -> None:
        if self.overlap:
            self.overlap.close()
        if self._ema_group and self.overlap and self.overlap.worker.has_ended_well:
            self._ema_group.close()
        self.store.close()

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


def _only(keys: Collection[str], gradients: Gradients) -> list[tuple[Fragment, torch.Tensor]]:
    return [(fragment, gradient) for fragment, gradient in gradients if fragment.key in keys]
