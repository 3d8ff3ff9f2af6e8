"""Join the ranges that the ranks have written into the sections of a checkpoint's index."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from dstrainer.checkpoint.formats.native.index import Runs, to_runs
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.keys import split_key

# For each section, the (key, offset, length) of every range that one rank has written.
WrittenRanges = dict[str, list[tuple[str, int, int]]]

# The other sections (master, optimizer, ema) hold trained tensors.
_ROLE_OF_SECTION = {"frozen": "frozen", "buffers": "buffer"}


def join_ranges(
    ranges_by_rank: Sequence[WrittenRanges], tensors: Mapping[str, TensorInfo], ema_networks: Collection[str]
) -> dict[str, dict[str, Runs]]:
    """The runs of each tensor in each section. Raises unless the ranges cover every tensor exactly once."""
    sections = {}
    for section in ranges_by_rank[0]:
        pieces = defaultdict(list)
        for rank, ranges in enumerate(ranges_by_rank):
            for key, offset, length in ranges.get(section, []):
                pieces[key].append((offset, length, rank))
        keys = _keys_in(section, tensors, ema_networks)
        sections[section] = {key: to_runs(key, pieces[key], tensors[key].numel) for key in keys}
    return sections


def _keys_in(section: str, tensors: Mapping[str, TensorInfo], ema_networks: Collection[str]) -> list[str]:
    role = _ROLE_OF_SECTION.get(section, "trained")
    keys = [key for key, info in tensors.items() if info.role == role]
    if section == "ema":
        return [key for key in keys if split_key(key)[0] in ema_networks]
    return keys
