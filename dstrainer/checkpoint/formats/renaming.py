"""Translate the names of a model's tensors and modules between its makers' spelling and diffusers'."""

import re
from dataclasses import dataclass

_IN_BLOCK = re.compile(r"(\w+)\.(\d+)\.(.+)")


@dataclass(frozen=True)
class Renaming:
    """Tables from the beginnings of names in one spelling to those in the other. Other names stay as they are."""

    outside_blocks: dict[str, str]
    block_lists: dict[str, str]
    # What follows `LIST.NUMBER.`
    inside_block: dict[str, str]

    def apply(self, name: str) -> str:
        return self._translated(name) or name

    def covers(self, name: str) -> bool:
        return self._translated(name) is not None

    def covers_in_block(self, name: str) -> bool:
        return name.partition(".")[0] in self.block_lists and self.covers(name)

    def inverse(self) -> "Renaming":
        return Renaming(_inverse(self.outside_blocks), _inverse(self.block_lists), _inverse(self.inside_block))

    def _translated(self, name: str) -> str | None:
        found = _IN_BLOCK.fullmatch(name)
        if found is None or found[1] not in self.block_lists:
            return _replace_beginning(name, self.outside_blocks)
        inside = _replace_beginning(found[3], self.inside_block)
        return inside and f"{self.block_lists[found[1]]}.{found[2]}.{inside}"


def _replace_beginning(name: str, table: dict[str, str]) -> str | None:
    for old, new in table.items():
        if name == old or name.startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None


def _inverse(table: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in table.items()}
