"""Decide each setting between an option and the DeepSpeed file."""

import math
from typing import Any

from dstrainer.errors import UserError
from dstrainer.zero.config.read import Json, lookup


class Merger:
    """Collects every conflict, so that the user learns of all of them at once."""

    def __init__(self, file: Json, name: str) -> None:
        self.file = file
        self.name = name
        self.conflicts: list[str] = []

    def stated(self, path: str) -> Any:
        """The file's value, unless it has none or leaves it to us."""
        value = lookup(self.file, path)
        return None if value == "auto" else value

    def number(self, path: str, *, whole: bool = False, least: int = 0) -> Any:
        value = self.stated(path)
        return None if value is None else self.checked_number(path, value, whole=whole, least=least)

    def checked_number(self, path: str, value: Any, *, whole: bool = False, least: int = 0) -> Any:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not least <= number < math.inf or (whole and not number.is_integer()):
            kind = "a whole number" if whole else "a number"
            raise UserError(f'{self.name}: {path} is {value!r}; it must be "auto" or {kind} of at least {least}.')
        return int(number) if whole else number

    def choose(self, option: str, given: Any, path: str, stated: Any) -> Any:
        """The option's value or the file's; None if neither has one."""
        if given is not None and stated is not None and given != stated:
            self.conflict(option, given, path, stated)
        return stated if given is None else given

    def conflict(self, option: str, given: Any, path: str, stated: Any) -> None:
        self.conflicts.append(f"  --{option} is {given}, but {path} is {stated}")

    def raise_conflicts(self) -> None:
        if self.conflicts:
            remedy = 'For each, leave the option out or write "auto" in the file.'
            raise UserError("\n".join([f"The options disagree with {self.name}:", *self.conflicts, remedy]))
