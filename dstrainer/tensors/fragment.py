"""A rank's share of the networks, in a form that does not depend on the ZeRO stage."""

from dataclasses import dataclass

import torch

from dstrainer.optim.moments import Moments


@dataclass(eq=False)
class Fragment:
    """A contiguous range of one flattened parameter, as live views.

    `weight` is what the forward pass reads. `master` is its fp32 original; for a frozen parameter, and in fp32 under
    some layouts, the two are the same memory. `offset` is where the range starts in the parameter. Where several ranks
    hold the same range, one is `primary`. `moments` is its optimizer state.
    """

    key: str
    offset: int
    master: torch.Tensor
    weight: torch.Tensor
    primary: bool = True
    moments: Moments | None = None

    @property
    def length(self) -> int:
        return self.master.numel()

    @property
    def stop(self) -> int:
        return self.offset + self.length

    @property
    def weight_is_master(self) -> bool:
        return self.weight.data_ptr() == self.master.data_ptr()
