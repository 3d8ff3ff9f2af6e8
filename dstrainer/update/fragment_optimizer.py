"""Run an ordinary torch optimizer over fragments, so that its state follows parameters and not flat partitions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch

from dstrainer.config.resolved import ResolvedOptimizerConfig
from dstrainer.optim.moments import Moments
from dstrainer.optim.quantize import BLOCK
from dstrainer.tensors.fragment import Fragment
from dstrainer.update.backends import Shape, backend_for
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.param_groups import GroupSettings

# Weights on a device are updated in about so many windows. Only the last one's upload is not hidden behind the kernel.
UPLOAD_WINDOWS = 32


@dataclass
class _Piece:
    """A fragment, or a part of one that ends at a block boundary. The torch optimizer sees it as a parameter."""

    key: str
    master: torch.Tensor
    weight: torch.Tensor
    moments: Moments
    # Where it begins within its fragment.
    start: int = 0

    def slice_of(self, flat: torch.Tensor) -> torch.Tensor:
        """This piece of a tensor that is as long as the fragment."""
        return flat[self.start : self.start + self.moments.length].view(self.master.shape)


_PieceGradients = list[tuple[_Piece, torch.Tensor]]


class FragmentOptimizer:
    """One network's optimizer. It gives each trained fragment its `moments`, and updates fragments from gradients.

    `steps` is the caller's live count of each parameter's updates.
    """

    def __init__(
        self,
        config: ResolvedOptimizerConfig,
        fragments: Sequence[Fragment],
        shapes: Mapping[str, Shape],
        groups: Mapping[str, GroupSettings],
        *,
        offloaded: bool,
        steps: Mapping[str, int],
    ) -> None:
        self._config = config
        self._steps = steps
        self.backend = backend_for(config.name, offloaded=offloaded)
        self.encodings = {key: self.backend.encoding_for(shape) for key, shape in shapes.items()}
        self._window_length = self._choose_window_length(fragments)

        self._pieces: dict[Fragment, list[_Piece]] = {}
        masters_by_group: dict[GroupSettings, list[torch.Tensor]] = defaultdict(list)
        for fragment in fragments:
            fragment.moments = self.backend.new_moments(fragment, shapes[fragment.key])
            self._pieces[fragment] = self._split(fragment, fragment.moments, shapes[fragment.key])
            masters_by_group[groups[fragment.key]] += [piece.master for piece in self._pieces[fragment]]
        if not masters_by_group:
            # A rank may hold nothing, and torch refuses an empty list but not an empty group.
            masters_by_group[GroupSettings()] = []
        param_groups = [{"params": masters, "settings": group} for group, masters in masters_by_group.items()]
        self._inner = self.backend.make_optimizer(param_groups, config.betas, config.eps)

    def set_rates(self, rates: Rates) -> None:
        """Set the learning rate, weight decay and betas of the coming update."""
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
        pieces: _PieceGradients = []
        for fragment, flat in gradients:
            pieces += [(piece, piece.slice_of(flat)) for piece in self._pieces[fragment]]
        if not write_weights:
            self._step(pieces, grad_scale, outputs={})
            return
        for window in self._windows(pieces):
            outputs = {}
            for piece, gradient in window:
                outputs[piece.master] = piece.weight if piece.weight.is_cpu else gradient
            self._step(window, grad_scale, outputs)
            for piece, gradient in window:
                if not piece.weight.is_cpu:
                    piece.weight.copy_(gradient, non_blocking=True)

    def _choose_window_length(self, fragments: Sequence[Fragment]) -> int:
        """How many elements the kernel updates before their weights are uploaded: a whole number of blocks."""
        is_on_device = not all(fragment.weight.is_cpu for fragment in fragments)
        windows = UPLOAD_WINDOWS if is_on_device and self.backend.is_fused_kernel else 1
        total = sum(fragment.length for fragment in fragments)
        return BLOCK * max(1, math.ceil(total / BLOCK / windows))

    def _split(self, fragment: Fragment, moments: Moments, shape: Shape) -> list[_Piece]:
        """Cut a fragment so that each piece with 8-bit state begins at a block boundary or lies within one block."""
        if self.backend.needs_whole_tensors:
            master = fragment.master.view(shape or (1,))
            return [_Piece(fragment.key, master, fragment.weight.view_as(master), moments)]
        cuts = {0, fragment.length}
        if moments.encoding != "fp32":
            first_block_boundary = -fragment.offset % BLOCK
            cuts.update(range(first_block_boundary, fragment.length, self._window_length))
        pieces = []
        for start, stop in pairwise(sorted(cuts)):
            state = moments.narrow(fragment.offset + start, fragment.offset + stop)
            pieces.append(_Piece(fragment.key, fragment.master[start:stop], fragment.weight[start:stop], state, start))
        return pieces

    def _windows(self, pieces: _PieceGradients) -> Iterator[_PieceGradients]:
        """Group the pieces that are updated together before their weights are uploaded."""
        window: _PieceGradients = []
        length = 0
        for piece, gradient in pieces:
            window.append((piece, gradient))
            length += gradient.numel()
            # Another optimizer takes one piece at a time, so that only one gradient is ever widened.
            if length >= self._window_length or not self.backend.is_fused_kernel:
                yield window
                window = []
                length = 0
        if window:
            yield window

    def _step(self, pieces: _PieceGradients, grad_scale: float, outputs: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """Update some pieces. Each master in `outputs` is also written to the tensor that it maps to."""
        written_by_kernel = {}
        if self.backend.is_fused_kernel:
            written_by_kernel = {master: out for master, out in outputs.items() if out.dtype != torch.float32}
            with self._attached(pieces):
                self._inner.step(grad_scale=grad_scale, outputs=written_by_kernel)  # type: ignore[call-overload]
        else:
            scaled = [(piece, gradient.float().mul_(grad_scale)) for piece, gradient in pieces]
            with self._attached(scaled):
                self._inner.step()
        for master, output in outputs.items():
            if master not in written_by_kernel:
                output.copy_(master)

    @contextmanager
    def _attached(self, pieces: _PieceGradients) -> Iterator[None]:
        """Give the torch optimizer these pieces' gradients and state. It steps whichever pieces have a gradient."""
        for piece, gradient in pieces:
            # Lets an fp32 master take a 16-bit gradient.
            piece.master.grad_dtype = None
            piece.master.grad = gradient
            step = self._steps[piece.key]
            self._inner.state[piece.master] = self.backend.optimizer_state(piece.key, piece.moments, step)
        yield
        for piece, _ in pieces:
            piece.master.grad = None
