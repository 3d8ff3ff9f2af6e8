"""Lay out lists and tables for messages."""

from collections.abc import Mapping, Sequence

_MAX_NAMES = 8


def abridged(names: Sequence[str]) -> str:
    """The first few names, and a count of the rest."""
    listed = ", ".join(names[:_MAX_NAMES])
    if len(names) <= _MAX_NAMES:
        return listed
    return f"{listed} and {len(names) - _MAX_NAMES} more"


def aligned(rows: Mapping[str, object]) -> str:
    """A table of two columns."""
    width = max(map(len, rows))
    return "\n".join(f"{label:<{width}}  {value}" for label, value in rows.items())
