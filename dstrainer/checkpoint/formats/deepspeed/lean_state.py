"""The optimizer state that `dstrainer.integrations` adds to each rank's file of a DeepSpeed checkpoint.

DeepSpeed stores state for a flat partition. Ours follows the parameters, so it has an entry of its own.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dstrainer.errors import UserError
from dstrainer.optim.moments import Moments
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.keys import split_key

LEAN_STATE = "dstrainer"
_VERSION = 1


class SavedFragment(NamedTuple):
    master: torch.Tensor
    moments: Moments


def lean_state_of(fragments: Iterable[Fragment]) -> dict[str, Any]:
    """The entry, of live tensors. The masters are views of DeepSpeed's, so `torch.save` stores them once."""
    saved = {}
    for fragment in fragments:
        assert fragment.moments is not None
        moments = fragment.moments.read(fragment.offset, fragment.stop)
        _, name = split_key(fragment.key)
        saved[name] = {
            "offset": fragment.offset,
            "master": fragment.master.read(0, fragment.length),
            "encoding": moments.encoding,
            "moments": moments.tensors,
        }
    return {"version": _VERSION, "fragments": saved}


def read_lean_state(optimizer_state: Mapping[str, Any], path: Path) -> dict[str, SavedFragment]:
    """A rank's fragments, by their parameters' names."""
    entry = optimizer_state[LEAN_STATE]
    if entry["version"] > _VERSION:
        raise UserError(f"{path} has optimizer state of a later release of dstrainer. Upgrade to read it.")
    fragments = {}
    for name, saved in entry["fragments"].items():
        moments = Moments(saved["encoding"], saved["offset"], len(saved["master"]), saved["moments"])
        fragments[name] = SavedFragment(saved["master"], moments)
    return fragments


def joined_moments(ranks: Iterable[Mapping[str, SavedFragment]], name: str, numel: int) -> list[Moments]:
    """A parameter's moments from all ranks, in order. A ValueError unless they cover it."""
    pieces = [fragments[name].moments for fragments in ranks if name in fragments]
    if [0, *(piece.stop for piece in pieces)] != [*(piece.offset for piece in pieces), numel]:
        raise ValueError(f"the optimizer state of {name} has a gap")
    return pieces
