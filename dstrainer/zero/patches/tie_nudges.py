"""Make DeepSpeed's own cast to bf16 round ties away from zero, so that lean offload on or off gives the same bits.

Without lean offload DeepSpeed casts the masters itself, with ties to even. For the length of its step, we move each
master that is a tie away from zero by its last bit.
"""

from collections.abc import Iterable

import torch

from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.split import tie_places


class TieNudges:
    def __init__(self) -> None:
        # A range of masters as integers, and the places of its ties.
        self._nudged: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, fragments: Iterable[Fragment]) -> None:
        """Call between their update and their cast."""
        for fragment in fragments:
            for window in fragment.master.windows() if fragment.rounds_ties_away else ():
                places = tie_places(window)
                bits = window.view(torch.int32)
                bits[places] += 1
                self._nudged.append((bits, places))

    def undo(self) -> None:
        if self._nudged and torch.accelerator.is_available():
            # ZeRO-3 may still be uploading them.
            torch.accelerator.synchronize()
        for bits, places in self._nudged:
            bits[places] -= 1
