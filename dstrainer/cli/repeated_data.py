"""Collect the values of a repeated --task.data or --task.val_data, of which the parser would keep only the last."""

import json
from typing import Any

import yaml

from dstrainer.errors import UserError

_KEYS = ("data", "val_data")


def collect_repeats(words: list[str]) -> tuple[list[str], list[str]]:
    """The words with each repeated option given once, as a list, and the names of those options."""
    repeated = []
    for key in _KEYS:
        others, values, place = _take_option(words, (f"--task.{key}", f"--task.init_args.{key}"))
        # As ever, null takes back what came before it.
        while "null" in values[:-1]:
            values = values[values.index("null") + 1 :]
        values = list(dict.fromkeys(values))
        if len(values) > 1 and values[-1] != "null":
            entries = [entry for value in values for entry in _entries(value)]
            words = [
                *others[:place],
                f"--task.{key}={json.dumps(entries, ensure_ascii=False, default=str)}",
                *others[place:],
            ]
            repeated.append(f"--task.{key}")
    return words, repeated


def _take_option(words: list[str], names: tuple[str, ...]) -> tuple[list[str], list[str], int]:
    """The other words, the option's values, and the place among the others at which it last stood."""
    others: list[str] = []
    values = []
    place = 0
    remaining = iter(words)
    for word in remaining:
        name, sign, value = word.partition("=")
        if name not in names:
            others.append(word)
            continue
        if not sign:
            value = next(remaining, "--")
            if value.startswith("--"):
                raise UserError(f"{name} needs a value.")
        values.append(value)
        place = len(others)
    return others, values, place


def _entries(value: str) -> list[Any]:
    """The data sets in one value: a path, or a mapping or a list in YAML. Text and video tasks both take mappings."""
    items = [value]
    if value.startswith(("[", "{")):
        try:
            loaded = yaml.safe_load(value)
            items = loaded if isinstance(loaded, list) else [loaded]
        except (yaml.YAMLError, ValueError, RecursionError):
            pass  # A glob such as [ab]*.jsonl.
    return [{"path": item} if isinstance(item, str) else item for item in items]
