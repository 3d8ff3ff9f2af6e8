"""Declare an option's range on its field, and find the options of a dataclass that are empty or out of range."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from types import NoneType
from typing import Any


@dataclass(frozen=True)
class Range:
    """The values that an option may take."""

    # Completes the message "it must be ...".
    requirement: str
    allows: Callable[[Any], bool]


AT_LEAST_ONE = Range("at least 1", lambda value: 1 <= value < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)
POSITIVE = Range("more than 0", lambda value: 0 < value < math.inf)
FRACTION = Range("from 0 to 1", lambda value: 0 <= value <= 1)
DECAY = Range("0 or more and less than 1", lambda value: 0 <= value < 1)
TWO_DECAYS = Range("two numbers, each 0 or more and less than 1", lambda values: all(map(DECAY.allows, values)))
PATH = Range("a path, not empty", bool)


def option(default: Any, allowed: Range) -> Any:
    """A dataclass field with a range."""
    return field(default=default, metadata={"range": allowed})


def empty_values(group: Any, prefix: str = "") -> Iterator[str]:
    """A message for each option that is None and may not be. The parser reads a YAML key without a value as None."""
    for each in fields(group):
        value = getattr(group, each.name)
        is_optional = each.default is None or each.default_factory is NoneType
        if is_dataclass(value):
            yield from empty_values(value, f"{prefix}{each.name}.")
        elif value is None and not is_optional:
            yield f"--{prefix}{each.name} is empty. Give it a value, or leave it out."


def values_out_of_range(group: Any, prefix: str = "") -> Iterator[str]:
    """A message for each option that is outside the range on its field."""
    for each in fields(group):
        value = getattr(group, each.name)
        allowed = each.metadata.get("range")
        if is_dataclass(value):
            yield from values_out_of_range(value, f"{prefix}{each.name}.")
        elif allowed and value is not None and not allowed.allows(value):
            yield f"--{prefix}{each.name} is {value!r}; it must be {allowed.requirement}."
