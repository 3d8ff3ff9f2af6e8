"""Decide each setting between an option and the DeepSpeed file."""

import math
from typing import Any

from dstrainer.errors import UserError
from dstrainer.zero.config.read import Json, lookup


class Merger:
    """Reads values from a DeepSpeed file, and compares them with the options.

    It collects every conflict, so that the user learns of all of them at once. `name` names the file in messages.
    """

    def __init__(self, file: Json, name: str) -> None:
        self.file = file
        self.name = name
        self.conflicts: list[str] = []

    def stated(self, path: str) -> Any:
        """The file's value at a dotted path. None if it has none, or says "auto"."""
        value = lookup(self.file, path)
        return None if value == "auto" else value

    def number(self, path: str, *, whole: bool = False, least: int = 0) -> Any:
        """Like `stated`, for a value that must be a number."""
        value = self.stated(path)
        return None if value is None else self.checked_number(path, value, whole=whole, least=least)

    def checked_number(self, path: str, value: Any, *, whole: bool = False, least: int = 0) -> Any:
        """The value as a float, or as an int if `whole`. Raise unless it is finite and at least `least`."""
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        is_in_range = least <= number < math.inf
        if not is_in_range or (whole and not number.is_integer()):
            kind = "a whole number" if whole else "a number"
            raise UserError(f'{self.name}: {path} is {value!r}; it must be "auto" or {kind} of at least {least}.')
        return int(number) if whole else number

    def choose(self, option: str, given: Any, path: str, stated: Any) -> Any:
        """The option's value, or else the file's, or else None. If they differ, record a conflict."""
        if given is not None and stated is not None and given != stated:
            self.conflict(option, given, path, stated)
        return stated if given is None else given

    def conflict(self, option: str, given: Any, path: str, stated: Any) -> None:
        """Record that an option disagrees with the file."""
        self.conflicts.append(f"  --{option} is {given}, but {path} is {stated}")

    def raise_conflicts(self) -> None:
        """Raise one UserError that lists the recorded conflicts, if there are any."""
        if self.conflicts:
            remedy = 'For each, leave the option out or write "auto" in the file.'
            raise UserError("\n".join([f"The options disagree with {self.name}:", *self.conflicts, remedy]))
