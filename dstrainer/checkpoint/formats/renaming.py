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
        found = _IN_BLOCK.fullmatch(name)
        if found is None or found[1] not in self.block_lists:
            return _replace_beginning(name, self.outside_blocks)
        block_list, number, inside = found.groups()
        return f"{self.block_lists[block_list]}.{number}.{_replace_beginning(inside, self.inside_block)}"

    def inverse(self) -> "Renaming":
        return Renaming(_inverse(self.outside_blocks), _inverse(self.block_lists), _inverse(self.inside_block))


def _replace_beginning(name: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        if name == old or name.startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def _inverse(table: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in table.items()}
