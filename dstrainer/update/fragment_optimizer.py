"""One network's optimizer, over ranges of fragments, so that its state follows parameters and not flat partitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dstrainer.config.resolved import ResolvedOptimizerConfig
from dstrainer.optim import kernel
from dstrainer.optim.host_adamw import Hyperparameters
from dstrainer.optim.moments import Moments
from dstrainer.optim.quantize import BLOCK
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.split import Halves, high_half, low_half
from dstrainer.update.backends import Shape, TorchBackend, backend_for
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.param_groups import GroupSettings
from dstrainer.utils.seeding import derive_seed


@dataclass
class Operands:
    """A range of one fragment, with its state in memory."""

    fragment: Fragment
    # How often its parameter has been updated before.
    step: int
    master: torch.Tensor | Halves
    gradient: torch.Tensor
    moments: Moments
    # Receives the new weights, and may be the gradient. None if the engine casts them from the masters.
    output: torch.Tensor | None

    def at_block_boundaries(self) -> list["Operands"]:
        """Parts that each begin at a boundary of the 8-bit blocks, or lie within one block."""
        head = -self.moments.offset % BLOCK
        if not 0 < head < self.moments.length:
            return [self]
        return [self._narrow(0, head), self._narrow(head, self.moments.length)]

    def _narrow(self, start: int, stop: int) -> "Operands":
        master = self.master
        offset = self.moments.offset
        return replace(
            self,
            master=Halves(*(half[start:stop] for half in master)) if isinstance(master, Halves) else master[start:stop],
            gradient=self.gradient[start:stop],
            moments=self.moments.narrow(offset + start, offset + stop),
            output=None if self.output is None else self.output[start:stop],
        )


class FragmentOptimizer:
    """Holds the hyperparameters and no state, which comes with each call."""

    def __init__(
        self,
        config: ResolvedOptimizerConfig,
        shapes: Mapping[str, Shape],
        groups: Mapping[str, GroupSettings],
        *,
        offloaded: bool,
    ) -> None:
        self._config = config
        self._shapes = shapes
        self.backend = backend_for(config.name, offloaded=offloaded)
        self.encodings = {key: self.backend.encoding_for(shape) for key, shape in shapes.items()}
        self._noise_origins = {key: derive_seed(key) for key in shapes}
        # For the coming update, by group, step and gradient scale.
        self._coefficients: dict[tuple[GroupSettings, int, float], kernel.Coefficients] = {}
        by_settings: dict[GroupSettings, dict[str, Any]] = {}
        for key in shapes:
            by_settings.setdefault(groups[key], {"params": [], "settings": groups[key]})
        self._param_groups = list(by_settings.values())
        self._group_of = {key: by_settings[groups[key]] for key in shapes}
        if isinstance(self.backend, TorchBackend):
            # It keeps these very dicts, and adds its defaults to them.
            self._inner = self.backend.make_optimizer(self._param_groups, config.betas, config.eps)
        else:
            for group in self._param_groups:
                group |= {"betas": config.betas, "eps": config.eps}

    def set_rates(self, rates: Rates) -> None:
        """Set the learning rate, weight decay and betas of the coming update."""
        self._coefficients.clear()
        for group in self._param_groups:
            group["lr"] = rates.lr * group["settings"].lr_multiplier
            group["weight_decay"] = 0.0 if group["settings"].no_decay else self._config.weight_decay
            if rates.betas:
                group["betas"] = (*rates.betas, *group["betas"][2:])
            if rates.groups:
                group |= rates.groups[group["settings"].number]

    def step(self, ranges: Sequence[Operands], grad_scale: float) -> None:
        """Update the ranges from their gradients times `grad_scale`, which uses the gradients up."""
        parts = [part for operands in ranges for part in operands.at_block_boundaries()]
        if isinstance(self.backend, TorchBackend):
            self._step_in_torch(self.backend, parts, grad_scale)
            return
        kernel.adamw([self._segment(part, grad_scale) for part in parts])
        for part in parts:
            # The kernel writes only 16-bit outputs.
            if part.output is not None and part.output.dtype == torch.float32:
                _write_output(part, part.master)

    def _segment(self, part: Operands, grad_scale: float) -> kernel.Segment:
        """The range as the fused kernel takes it."""
        key = part.fragment.key
        weight, low = part.master if isinstance(part.master, Halves) else (part.master, None)
        output = part.output if part.output is not None and part.output.dtype != torch.float32 else None
        output_format = 0
        if output is not None:
            output_format = kernel.BF16_TIES_AWAY if part.fragment.rounds_ties_away else kernel.FORMATS[output.dtype]
        tensors = [weight, part.gradient, output, *part.moments.tensors.values()]
        # The kernel trusts its pointers.
        assert all(tensor is None or (tensor.is_cpu and tensor.is_contiguous()) for tensor in (*tensors, low))
        assert len(weight) == len(part.gradient) == part.moments.length
        step = part.step + 1
        return kernel.Segment(
            *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
            low=None if low is None else low.data_ptr(),
            length=part.moments.length,
            grad_format=kernel.FORMATS[part.gradient.dtype],
            output_format=output_format,
            # An element's rounding noise follows from its key and offset, so it is the same on any layout.
            noise_origin=(self._noise_origins[key] + part.moments.offset) % 2**32,
            step=step % 2**32,
            coefficients=self._coefficients_for(self._group_of[key], step, grad_scale),
        )

    def _coefficients_for(self, group: dict[str, Any], step: int, grad_scale: float) -> kernel.Coefficients:
        entry = (group["settings"], step, grad_scale)
        if entry not in self._coefficients:
            self._coefficients[entry] = Hyperparameters.from_group(group).coefficients(step, grad_scale)
        return self._coefficients[entry]

    def _step_in_torch(self, backend: TorchBackend, parts: Sequence[Operands], grad_scale: float) -> None:
        """The ranges are the torch optimizer's parameters for the length of one step."""
        masters = []
        for part in parts:
            key = part.fragment.key
            master = part.master.joined() if isinstance(part.master, Halves) else part.master.detach()
            masters.append(master)
            parameter = master.view(self._shapes[key] or (1,)) if backend.needs_whole_tensors else master
            parameter.grad = part.gradient.float().mul_(grad_scale).view_as(parameter)
            self._group_of[key]["params"].append(parameter)
            self._inner.state[parameter] = backend.optimizer_state(key, part.moments, part.step)
        self._inner.step()
        self._inner.state.clear()
        for group in self._param_groups:
            group["params"].clear()
        for part, master in zip(parts, masters, strict=True):
            if isinstance(part.master, Halves):
                part.master.low.copy_(low_half(master))
            _write_output(part, master)


def _write_output(part: Operands, master: Any) -> None:
    if part.output is not None and not part.fragment.weight_is_master:
        part.output.copy_(high_half(master) if part.fragment.rounds_ties_away else master)
