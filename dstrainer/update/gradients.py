"""How a reduced gradient reaches the update, whatever has computed it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch

from dstrainer.tensors.fragment import Fragment

# Each fragment with its flat gradient.
Gradients = Iterable[tuple[Fragment, torch.Tensor]]


@dataclass(frozen=True)
class ReducedGradients:
    """A step's gradient, summed over micro-batches and averaged over ranks. It is finite, and not yet clipped.

    ZeRO-3 hands it over in several parts, each with the same norm.
    """

    # The part that is to be applied now.
    ready: Gradients
    # All of this rank's parts. It can be read only before the first one is applied.
    whole: Gradients
    # The norm over all ranks. It and the gradients are still multiplied by the loss scale.
    scaled_norm: float
    loss_scale: float


class GradientSource(Protocol):
    """What the update needs of an engine. `zero.engine.Engine` is one."""

    @property
    def trained(self) -> Sequence[Fragment]:
        """This rank's fragments of the trained parameters."""

    def weight_handles(self) -> Mapping[str, torch.Tensor]:
        """For each trained parameter, the tensor through which everything reads this rank's weights."""

    def step(self, apply: Callable[[ReducedGradients], None], lr: float) -> bool:
        """Hand the gradient to `apply` and publish the new weights. False, with neither done, if it is not finite."""

    def gradient_buffer_lent(self) -> AbstractContextManager[None]:
        """A block in which the fragments' gradient buffers hold something else, so that a backward pass is refused."""

    def publish_weights(self) -> None:
        """Make what has been written to the fragments' weights visible to the forward pass."""
