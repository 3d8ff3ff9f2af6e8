"""Pair the tensors of a source with those of the live networks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.tensors.info import TensorInfo
from dstrainer.utils.text import abridged

# The most elements that are read at once.
WINDOW = 1 << 22


@dataclass
class Match:
    """`pairs` gives the stored key for each live one; `mismatches` describes the rest, by kind."""

    pairs: dict[str, str] = field(default_factory=dict)
    mismatches: dict[str, list[str]] = field(default_factory=lambda: {"missing": [], "unexpected": [], "misshapen": []})

    def report(self, kinds: Sequence[str]) -> list[str]:
        """One line for each of those kinds of mismatch that occurs."""
        lines = []
        for kind in kinds:
            found = self.mismatches[kind]
            if found:
                lines.append(f"  {len(found)} {kind}: {abridged(found)}")
        return lines


def match_tensors(live: Mapping[str, TensorInfo], source: Source, translate: Callable[[str], str]) -> Match:
    """Pair tensors by name. `translate` turns a stored key into a live one. Any name of a tied tensor will do."""
    stored_keys = _stored_keys_by_live_name(source, translate)
    match = Match()
    used = set()
    for key, info in live.items():
        names = [name for name in (key, *info.aliases) if name in stored_keys]
        if not names:
            match.mismatches["missing"].append(key)
            continue
        stored_key, *others = dict.fromkeys(stored_keys[name] for name in names)
        used.add(stored_key)
        # A state dict stores a tied tensor under each of its names.
        used.update(other for other in others if _equal(source, stored_key, other))
        shape = source.tensors[stored_key].shape
        if shape == info.shape:
            match.pairs[key] = stored_key
        else:
            match.mismatches["misshapen"].append(f"{key} (stored {list(shape)}, needed {list(info.shape)})")
    match.mismatches["unexpected"] = [translate(key) for key in source.tensors if key not in used]
    return match


def _stored_keys_by_live_name(source: Source, translate: Callable[[str], str]) -> dict[str, str]:
    stored_keys: dict[str, str] = {}
    for key, info in source.tensors.items():
        for name in map(translate, (key, *info.aliases)):
            if stored_keys.setdefault(name, key) != key:
                raise UserError(
                    f"--init.rename gives both {stored_keys[name]} and {key} the name {name}. Narrow the pattern."
                )
    return stored_keys


def _equal(source: Source, first: str, second: str) -> bool:
    """Whether two stored tensors have the same shape and values."""
    if source.tensors[first].shape != source.tensors[second].shape:
        return False
    for start, stop in windows(0, source.tensors[first].numel):
        if not torch.equal(source.read(first, start, stop), source.read(second, start, stop)):
            return False
    return True


def windows(start: int, stop: int) -> list[tuple[int, int]]:
    """Split a range at multiples of WINDOW, which cuts no block of 8-bit optimizer state."""
    cuts = range(start - start % WINDOW, stop, WINDOW)
    return [(max(start, cut), min(stop, cut + WINDOW)) for cut in cuts]
