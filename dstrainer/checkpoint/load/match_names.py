"""Pair the tensors of a source with those of the live networks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.tensors.info import TensorInfo
from dstrainer.utils.text import abridged

WINDOW = 1 << 22


@dataclass
class Match:
    """`pairs` gives the stored key for each live one; `mismatches` describes the rest, by kind."""

    pairs: dict[str, str] = field(default_factory=dict)
    mismatches: dict[str, list[str]] = field(default_factory=lambda: {"missing": [], "unexpected": [], "misshapen": []})

    def report(self, kinds: Sequence[str]) -> list[str]:
        return [f"  {len(found)} {kind}: {abridged(found)}" for kind in kinds if (found := self.mismatches[kind])]


def match_tensors(live: Mapping[str, TensorInfo], source: Source, translate: Callable[[str], str]) -> Match:
    """`translate` turns a stored key into a live one. Any name of a tied tensor will do."""
    stored: dict[str, str] = {}
    for key, info in source.tensors.items():
        for name in map(translate, (key, *info.aliases)):
            if stored.setdefault(name, key) != key:
                raise UserError(
                    f"--init.rename gives both {stored[name]} and {key} the name {name}. Narrow the pattern."
                )
    match, used = Match(), set()
    for key, info in live.items():
        found = list(dict.fromkeys(stored[name] for name in (key, *info.aliases) if name in stored))
        if not found:
            match.mismatches["missing"].append(key)
            continue
        used |= {other for other in found if other == found[0] or _equal(source, found[0], other)}
        if (shape := source.tensors[found[0]].shape) == info.shape:
            match.pairs[key] = found[0]
        else:
            match.mismatches["misshapen"].append(f"{key} (stored {list(shape)}, needed {list(info.shape)})")
    match.mismatches["unexpected"] = [translate(key) for key in source.tensors if key not in used]
    return match


def _equal(source: Source, first: str, second: str) -> bool:
    """A state dict stores tied tensors twice."""
    numel = source.tensors[first].numel
    return source.tensors[first].shape == source.tensors[second].shape and all(
        torch.equal(source.read(first, start, stop), source.read(second, start, stop))
        for start, stop in windows(0, numel)
    )


def windows(start: int, stop: int) -> list[tuple[int, int]]:
    """The range in bounded parts, cut at multiples of the window so that no 8-bit block is cut."""
    cuts = range(start - start % WINDOW, stop, WINDOW)
    return [(max(start, cut), min(stop, cut + WINDOW)) for cut in cuts]
