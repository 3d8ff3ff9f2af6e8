"""Run an ordinary torch optimizer over fragments, so that its state follows parameters and not flat partitions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from dstrainer.config import OptimizerConfig
from dstrainer.errors import UserError
from dstrainer.optim import kernel, quantize_bnb
from dstrainer.optim.host_adamw import MIN_8BIT_SIZE, HostAdamW8bit
from dstrainer.optim.moments import BLOCK, Encoding, Moments
from dstrainer.tensors.fragment import Fragment
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.param_groups import GroupSettings
from dstrainer.utils.seeding import derive_seed

_CAME_THIRD_BETA = 0.9999
# Weights on a device are updated in about so many windows. Only the last one's upload is not hidden behind the kernel.
UPLOAD_WINDOWS = 32


@dataclass
class _Piece:
    """A fragment, or a part of one that ends at a block boundary: a parameter to the inner optimizer."""

    key: str
    master: torch.Tensor
    weight: torch.Tensor
    moments: Moments
    start: int = 0

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        """This piece of a tensor that is as long as the fragment."""
        return flat[self.start : self.start + self.moments.length].view(self.master.shape)


_Gradients = list[tuple[_Piece, torch.Tensor]]


class FragmentOptimizer:
    """Gives each trained fragment its `moments`, and updates fragments from their gradients.

    `steps` is the caller's live count of each parameter's updates.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        fragments: Sequence[Fragment],
        shapes: Mapping[str, tuple[int, ...]],
        settings: Mapping[str, GroupSettings],
        *,
        offloaded: bool,
        steps: Mapping[str, int],
    ) -> None:
        self._config = config
        self._kind: Encoding = "came" if config.name == "came" else "fp32"
        if config.name == "adamw8bit":
            self._kind = "host8" if offloaded else "bnb8"
        self.encodings = {key: self._encoding_for(shape) for key, shape in shapes.items()}
        self._steps = steps
        self._window = self._window_length(fragments)
        self._pieces = {fragment: self._give_state(fragment, shapes[fragment.key]) for fragment in fragments}
        grouped: dict[GroupSettings, list[torch.Tensor]] = defaultdict(list)
        for fragment, pieces in self._pieces.items():
            grouped[settings[fragment.key]] += [piece.master for piece in pieces]
        groups = [{"params": masters, "settings": key} for key, masters in grouped.items()]
        # A rank may hold nothing, and torch refuses an empty list but not an empty group.
        self._inner = self._make_inner(groups or [{"params": [], "settings": GroupSettings(False, 1.0, False)}])

    @property
    def description(self) -> str:
        if self._kind == "host8":
            return f"adamw8bit, fused host kernel ({kernel.instruction_set()}, {torch.get_num_threads()} threads)"
        return {"bnb8": "adamw8bit, bitsandbytes", "fp32": "adamw, 32-bit state", "came": "came"}[self._kind]

    def set_rates(self, rates: Rates) -> None:
        for group in self._inner.param_groups:
            group["lr"] = rates.lr * group["settings"].lr_multiplier
            group["weight_decay"] = 0.0 if group["settings"].no_decay else self._config.weight_decay
            if rates.betas:
                group["betas"] = (*rates.betas, *group["betas"][2:])

    def update(
        self, gradients: Iterable[tuple[Fragment, torch.Tensor]], grad_scale: float, *, write_weights: bool = False
    ) -> None:
        """Update some fragments from their flat gradients times `grad_scale`, which uses the gradients up.

        With `write_weights` the fragments' weights are updated too. A weight on a device gets there by way of its
        gradient's memory, in an upload that is queued on the current stream: the host must not write there until the
        stream has passed it.
        """
        of_pieces = [(piece, piece.of(flat)) for fragment, flat in gradients for piece in self._pieces[fragment]]
        if not write_weights:
            self._step(of_pieces, grad_scale, {})
            return
        for window in self._windows(of_pieces):
            outputs = {piece.master: piece.weight if piece.weight.is_cpu else gradient for piece, gradient in window}
            self._step(window, grad_scale, outputs)
            for piece, gradient in window:
                if not piece.weight.is_cpu:
                    piece.weight.copy_(gradient, non_blocking=True)

    def _window_length(self, fragments: Sequence[Fragment]) -> int:
        """How many elements the kernel updates before their weights are uploaded: a whole number of blocks."""
        uploads = self._kind == "host8" and not all(fragment.weight.is_cpu for fragment in fragments)
        total = sum(fragment.length for fragment in fragments)
        return BLOCK * max(1, math.ceil(total / BLOCK / (UPLOAD_WINDOWS if uploads else 1)))

    def _windows(self, gradients: _Gradients) -> Iterator[_Gradients]:
        window: _Gradients = []
        length = 0
        for piece, gradient in gradients:
            window.append((piece, gradient))
            length += gradient.numel()
            # Another optimizer takes one piece at a time, so that only one gradient is ever widened.
            if length >= self._window or self._kind != "host8":
                yield window
                window = []
                length = 0
        if window:
            yield window

    def _step(self, gradients: _Gradients, scale: float, outputs: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """Update some pieces, and write the new value of each master in `outputs` there."""
        written = {}
        if isinstance(self._inner, HostAdamW8bit):
            written = {master: output for master, output in outputs.items() if output.dtype != torch.float32}
            with self._stepping(gradients):
                self._inner.step(grad_scale=scale, outputs=written)
        else:
            with self._stepping([(piece, gradient.float().mul_(scale)) for piece, gradient in gradients]):
                self._inner.step()
        for master, output in outputs.items():
            if master not in written:
                output.copy_(master)

    @contextmanager
    def _stepping(self, gradients: _Gradients) -> Iterator[None]:
        """The inner optimizer steps whichever pieces have a gradient."""
        for piece, gradient in gradients:
            piece.master.grad_dtype = None
            piece.master.grad = gradient
            self._inner.state[piece.master] = self._inner_state(piece)
        yield
        for piece, _ in gradients:
            piece.master.grad = None

    def _encoding_for(self, shape: tuple[int, ...]) -> Encoding:
        # By the size of the whole parameter, so that the layout has no say.
        small = torch.Size(shape).numel() < MIN_8BIT_SIZE
        return "fp32" if small and self._kind != "came" else self._kind

    def _give_state(self, fragment: Fragment, shape: tuple[int, ...]) -> list[_Piece]:
        encoding, device = self.encodings[fragment.key], fragment.master.device
        if encoding == "came":
            # CAME cannot take a scalar.
            master = fragment.master.view(shape or (1,))
            fragment.moments = Moments(encoding, 0, fragment.length, _came_state(master))
            return [_Piece(fragment.key, master, fragment.weight.view_as(master), fragment.moments)]
        fragment.moments = Moments.zeros(encoding, fragment.offset, fragment.length, device)
        cuts = {0, fragment.length}
        if encoding != "fp32":
            first_block_boundary = -fragment.offset % BLOCK
            cuts.update(range(first_block_boundary, fragment.length, self._window))
        pieces = []
        for start, stop in pairwise(sorted(cuts)):
            moments = fragment.moments.narrow(fragment.offset + start, fragment.offset + stop)
            pieces.append(
                _Piece(fragment.key, fragment.master[start:stop], fragment.weight[start:stop], moments, start)
            )
        return pieces

    def _make_inner(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        config = self._config
        assert config.betas is not None and config.eps is not None
        if self._kind == "host8":
            return HostAdamW8bit(groups, betas=config.betas, eps=config.eps)
        if self._kind == "fp32":
            return torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)
        if self._kind == "bnb8":
            from bitsandbytes.optim import AdamW8bit

            return AdamW8bit(groups, betas=config.betas, eps=config.eps)
        try:
            from came_pytorch import CAME
        except ImportError:
            raise UserError("--optimizer.name came needs the `came` extra: pip install came-pytorch") from None
        return CAME(groups, lr=1.0, betas=(*config.betas, _CAME_THIRD_BETA))

    def _inner_state(self, piece: _Piece) -> dict[str, Any]:
        """The inner optimizer's own names for the piece's live state."""
        step, tensors, device = self._steps[piece.key], piece.moments.tensors, piece.master.device
        if self._kind == "fp32":
            return {**tensors, "step": torch.full((), float(step), device=device)}
        if self._kind == "host8":
            return {**tensors, "step": step, "noise_origin": derive_seed(piece.key) + piece.moments.offset}
        if self._kind == "came":
            return {**tensors, "step": step}
        if piece.moments.encoding == "fp32":
            return {"step": step, "state1": tensors["exp_avg"], "state2": tensors["exp_avg_sq"]}
        state: dict[str, Any] = {"step": step}
        for number, moment in enumerate(("exp_avg", "exp_avg_sq"), start=1):
            state[f"state{number}"] = tensors[f"{moment}_codes"]
            state[f"absmax{number}"] = tensors[f"{moment}_scales"]
            state[f"qmap{number}"] = quantize_bnb.levels(moment, device)
        return state


def _came_state(master: torch.Tensor) -> dict[str, torch.Tensor]:
    shapes = {"exp_avg": master.shape, "exp_avg_sq": master.shape}
    if master.dim() >= 2:
        sides = {"row": master.shape[:-1], "col": master.shape[:-2] + master.shape[-1:]}
        shapes = {"exp_avg": master.shape} | {
            f"exp_avg_{of}_{side}": sides[side] for of in ("sq", "res") for side in sides
        }
    return {name: master.new_zeros(shape) for name, shape in shapes.items()}
