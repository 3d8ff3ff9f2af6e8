"""Decide where each array of the training state lives: on the device, in host memory or on disk."""

from collections.abc import Sequence

import torch

from dstrainer.optim.moments import Moments
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.split import SplitMasters
from dstrainer.tensors.stored_moments import StoredMoments
from dstrainer.tensors.values import InMemory, Values
from dstrainer.update.options import UpdateOptions
from dstrainer.update.scratch_file import ScratchFile
from dstrainer.utils.sizes import in_gib


class StateStore:
    """Arrays stay in memory while the budget lasts, so what is asked for last goes to the disk first."""

    def __init__(self, options: UpdateOptions) -> None:
        self._options = options
        self._file = None if options.spill_dir is None else ScratchFile(options.spill_dir)
        self._host_bytes = 0

    def place_masters(self, fragments: Sequence[Fragment]) -> None:
        """Give the fragments masters of the store's own. `fill` must follow."""
        if not self._options.owns_masters:
            return
        for fragment in fragments:
            weight = fragment.weight
            # A DeepSpeed file may keep some modules in fp32.
            if self._options.splits_masters and weight.dtype == torch.bfloat16:
                fragment.master = SplitMasters(weight, self.zeros(torch.int16, fragment.offset, fragment.length))
            elif weight.is_cpu and weight.dtype == torch.float32:
                fragment.master = InMemory(weight)
            else:
                fragment.master = self.zeros(torch.float32, fragment.offset, fragment.length)

    def place_moments(self, layout: Moments, fragment: Fragment) -> StoredMoments:
        """Zero state with the tensors of `layout`."""
        device = "cpu" if self._options.offloaded else fragment.weight.device
        arrays: dict[str, Values] = {}
        for name, tensor in layout.tensors.items():
            # Scales are a sixty-fourth of the codes, and would double the requests to the drive.
            if self._file is None or name.endswith("_scales"):
                arrays[name] = InMemory(torch.zeros_like(tensor, device=device))
            else:
                arrays[name] = self.zeros(tensor.dtype, layout.offset, layout.length)
        return StoredMoments(layout.encoding, layout.offset, layout.length, arrays)

    def zeros(self, dtype: torch.dtype, offset: int, length: int) -> Values:
        """An array for elements `offset` to `offset + length` of a parameter, in host memory or on disk."""
        size = length * dtype.itemsize
        if self._file and self._host_bytes + size > self._options.host_budget:
            return self._file.zeros(dtype, offset, length)
        self._host_bytes += size
        return InMemory(torch.zeros(length, dtype=dtype))

    def fill(self, fragments: Sequence[Fragment]) -> None:
        """Once all arrays have their places: reserve the disk, and start the masters from the weights."""
        if self._file:
            self._file.reserve()
        for fragment in fragments:
            if self._options.owns_masters and not fragment.weight_holds_master:
                for start, stop in fragment.master.ranges():
                    fragment.master.write(start, fragment.weight[start:stop].cpu())

    def describe(self) -> str | None:
        """For the start-up summary; None if nothing goes to a disk."""
        if self._file is None:
            return None
        how = "direct I/O" if self._file.is_direct else "no direct I/O on this file system, so slower"
        return f"{in_gib(self._file.size)} in {self._file.folder} ({how}), {in_gib(self._host_bytes)} in memory"

    def close(self) -> None:
        if self._file:
            self._file.close()
