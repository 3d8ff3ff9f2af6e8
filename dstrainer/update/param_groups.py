"""Parameter groups by name pattern."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dstrainer.config import ParameterGroup
from dstrainer.errors import UserError


@dataclass(frozen=True)
class GroupSettings:
    """What the groups that match one parameter come to."""

    frozen: bool = False
    lr_multiplier: float = 1.0
    no_decay: bool = False
    # Under a user's own loop, the place of its group in that loop's optimizer. See `Rates.groups`.
    number: int = 0


def assign_groups(groups: Sequence[ParameterGroup], names: Mapping[str, Sequence[str]]) -> dict[str, GroupSettings]:
    """The settings of each parameter, given every name that it goes by."""
    matches: dict[str, list[ParameterGroup]] = {key: [] for key in names}
    for group in groups:
        matched = [key for key in names if any(fnmatchcase(name, group.pattern) for name in names[key])]
        if not matched:
            every_name = [name for key in names for name in names[key]]
            nearest = difflib.get_close_matches(group.pattern, every_name, n=1, cutoff=0)
            raise UserError(
                f"--optimizer.groups: the pattern {group.pattern!r} matches no parameter. A pattern must match a whole "
                f"name, such as {nearest[0]!r}; use * for the rest of it."
            )
        for key in matched:
            matches[key].append(group)
    return {
        key: GroupSettings(
            frozen=any(group.frozen for group in matching),
            lr_multiplier=math.prod(group.lr_multiplier for group in matching),
            no_decay=any(group.no_decay for group in matching),
        )
        for key, matching in matches.items()
    }
