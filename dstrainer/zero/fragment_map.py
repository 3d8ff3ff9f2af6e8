"""Find this rank's fragments, and their gradients, in DeepSpeed's flat buffers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import deepspeed
import torch
from torch import nn

from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.values import InMemory
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.partitions import Shard, Stage

# Checking a whole embedding at once would take several times its size on the device.
_CHECK_WINDOW = 1 << 22


class FragmentMap:
    """The fragments are views: writing to one writes to the tensors that DeepSpeed computes with."""

    def __init__(
        self, stage: Stage, parameters: Mapping[str, nn.Parameter], settings: Settings, world: HostGroup
    ) -> None:
        self._stage = stage
        self.trained: list[Fragment] = []
        self.frozen: list[Fragment] = []
        # For each flat tensor of masters that DeepSpeed steps, the fragments within it.
        self.by_flat_masters: dict[torch.Tensor, list[tuple[Fragment, Shard]]] = defaultdict(list)

        keys = {parameter: key for key, parameter in parameters.items()}
        # Where all ranks hold a parameter whole, they take turns at being the one that saves it.
        saved_here = set(list(parameters)[world.rank :: world.size])
        owns_masters = settings.update_options(world.size).owns_masters
        for shard in stage.shards():
            if not shard.length:
                continue
            key = keys[shard.parameter]
            weight = shard.view_in(shard.weights)
            # Until the update has allocated masters of its own, the weights are all that there is.
            master = weight if owns_masters else shard.view_in(shard.masters)
            fragment = Fragment(key, shard.offset, InMemory(master), weight)
            fragment.rounds_ties_away = settings.rounds_ties_away and weight.dtype == torch.bfloat16
            if settings.is_lean:
                fragment.gradient_buffer = stage.gradient(shard)
            fragment.primary = settings.stage > 0 or key in saved_here
            self._check(fragment, shard.parameter, settings.config.precision)
            self.by_flat_masters[shard.masters].append((fragment, shard))
            self.trained.append(fragment)
        for key, parameter in parameters.items():
            offset, local = stage.local_range(parameter)
            if not parameter.requires_grad and local.numel():
                is_primary = settings.stage == 3 or key in saved_here
                self.frozen.append(Fragment(key, offset, InMemory(local), local, primary=is_primary))

    def gradients(self, flat_masters: Iterable[torch.Tensor]) -> Iterator[tuple[Fragment, torch.Tensor]]:
        """The fragments within these flat tensors, each with its gradient. Valid only while DeepSpeed steps."""
        for masters in flat_masters:
            for fragment, shard in self.by_flat_masters.get(masters, []):
                gradient = self._stage.gradient(shard)
                if gradient is not None:
                    yield fragment, gradient

    def _check(self, fragment: Fragment, parameter: nn.Parameter, precision: str) -> None:
        """Compare a fragment with its parameter, since a wrong map would corrupt every checkpoint in silence."""
        offset, local = self._stage.local_range(parameter)
        weight = local[fragment.offset - offset : fragment.stop - offset]
        is_finite = True
        is_equal = weight.data_ptr() == fragment.weight.data_ptr()
        masters = fragment.master.read(0, fragment.length)
        for part, master in zip(weight.split(_CHECK_WINDOW), masters.split(_CHECK_WINDOW), strict=True):
            is_finite = is_finite and bool(part.isfinite().all())
            is_equal = is_equal and torch.equal(master.to(part.dtype).to(part.device), part)
        if not is_finite:
            raise UserError(f"The initial weights of {fragment.key} are not finite in {precision}.")
        if not is_equal:
            raise RuntimeError(
                f"DeepSpeed {deepspeed.__version__} does not keep {fragment.key} where dstrainer expects."
            )
