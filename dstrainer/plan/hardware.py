"""The machines that a plan is made for."""

from dataclasses import dataclass

from dstrainer.plan.estimate import Estimate
from dstrainer.zero.memory_model import DEVICE

# The share of memory that a plan may fill. The rest is for the plan's own error, and on a GPU for the CUDA
# context and the allocator's gaps.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Hardware:
    ranks: int
    ranks_per_node: int
    # `auto`, `cpu` or `cuda`.
    accelerator: str
    # Of one device and of one node; None is not limited.
    device_memory: int | None
    host_memory: int | None
    # The terabytes that a node's drive is rated to have written to it.
    drive_tbw: float

    def fits(self, estimate: Estimate) -> bool:
        if not self.fits_device(estimate):
            return False
        return self.host_memory is None or estimate.node_host_bytes <= USABLE_SHARE * self.host_memory

    def fits_device(self, estimate: Estimate) -> bool:
        return self.device_memory is None or estimate.peaks[DEVICE] <= USABLE_SHARE * self.device_memory
