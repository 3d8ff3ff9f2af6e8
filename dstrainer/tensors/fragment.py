"""A rank's share of the networks, in a form that does not depend on the ZeRO stage."""

from dataclasses import dataclass

import torch

from dstrainer.tensors.split import SplitMasters, high_half
from dstrainer.tensors.stored_moments import StoredMoments
from dstrainer.tensors.values import InMemory, Values


@dataclass(eq=False)
class Fragment:
    """A contiguous range of one flattened parameter.

    `weight` is a live view of what the forward pass reads. `master` is its fp32 original; for a frozen parameter, and
    in fp32 under some layouts, the two are the same memory. `offset` is where the range starts in the parameter. Where
    several ranks hold the same range, one is `primary`. `moments` is its optimizer state.
    """

    key: str
    offset: int
    master: Values
    weight: torch.Tensor
    primary: bool = True
    moments: StoredMoments | None = None
    # Whether the weight is rounded as that of split masters is, so that splitting changes no result.
    rounds_ties_away: bool = False
    # Under lean offload, its range of the host gradient buffer. That is idle between an update and the next backward.
    gradient_buffer: torch.Tensor | None = None

    @property
    def length(self) -> int:
        return self.master.length

    @property
    def stop(self) -> int:
        return self.offset + self.length

    @property
    def weight_is_master(self) -> bool:
        return isinstance(self.master, InMemory) and self.weight.data_ptr() == self.master.tensor.data_ptr()

    @property
    def weight_holds_master(self) -> bool:
        """Whether the master is lost, whole or in part, if the weight is overwritten."""
        return self.weight_is_master or isinstance(self.master, SplitMasters)

    def refresh_weight(self) -> None:
        """Round the masters into the weight."""
        if self.weight_holds_master:
            return
        for start, stop in self.master.ranges():
            masters = self.master.read(start, stop)
            self.weight[start:stop].copy_(high_half(masters) if self.rounds_ties_away else masters)
