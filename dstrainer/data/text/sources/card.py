"""The subsets and splits that a data set's README.md declares under `configs:`."""

import posixpath
import re
from pathlib import Path
from typing import Any

import yaml

from dstrainer.data.text.sources.request import Request, listed
from dstrainer.data.text.sources.splits import choose_split

CARD_NAME = "README.md"
_MAX_CARD_CHARS = 16_000_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.DOTALL)
_KNOWN_KEYS = {"config_name", "data_files", "data_dir", "default", "description", "version", "features"}


def read_subset(request: Request, folder: Path) -> dict[str, Any] | None:
    """The card's entry for the wanted subset, or None if the folder has no card with subsets."""
    subsets = _read_subsets(request, folder / CARD_NAME)
    if not subsets:
        return None
    name = request.subset
    if name is None:
        defaults = [name for name, subset in subsets.items() if subset.get("default")]
        name = next(iter(defaults or subsets)) if defaults or len(subsets) == 1 else "default"
    if name not in subsets:
        example = f"{request.name}:{next(iter(subsets))}:{request.split or 'train'}"
        raise request.error(f"has no subset named {name}. It has: {listed(subsets)}. Name one, as in {example}.")
    return subsets[name]


def _read_subsets(request: Request, card: Path) -> dict[str, dict[str, Any]]:
    if not card.is_file():
        return {}
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        front_matter = _FRONT_MATTER.match(file.read(_MAX_CARD_CHARS))
    if not front_matter or not re.search("^configs:", front_matter[1], re.MULTILINE):
        return {}
    try:
        subsets = {}
        for subset in yaml.safe_load(front_matter[1])["configs"] or []:
            # Old cards list only names here.
            if not isinstance(subset, str):
                subsets[_text(subset["config_name"])] = subset
        return subsets
    except (yaml.YAMLError, RecursionError, KeyError, TypeError, ValueError):
        raise _bad_card_error(request) from None


def subset_folder(request: Request, subset: dict[str, Any]) -> str:
    try:
        return _inside(_text(subset.get("data_dir", ".")))
    except (TypeError, ValueError):
        raise _bad_card_error(request) from None


def split_patterns(request: Request, subset: dict[str, Any]) -> list[str]:
    """The globs of the wanted split, from the data set's root. There are none if the card leaves them to file names."""
    entries = subset.get("data_files")
    if not entries:
        return []
    folder = subset_folder(request, subset)
    splits: dict[str, list[str]] = {}
    try:
        for entry in _as_list(entries):
            split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
            for pattern in _as_list(patterns):
                splits.setdefault(_text(split), []).append(_inside(posixpath.join(folder, pattern)))
    except (KeyError, TypeError, ValueError):
        raise _bad_card_error(request) from None
    if not splits:
        raise _bad_card_error(request)
    return splits[choose_split(request, splits)]


def warn_of_reader_settings(request: Request, subset: dict[str, Any]) -> None:
    if settings := sorted(map(str, subset.keys() - _KNOWN_KEYS)):
        request.warn(f"the {CARD_NAME} of {request.name} sets {listed(settings)}, which is not applied.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise TypeError("not a name")
    return str(value)


def _inside(path: str) -> str:
    """A card is someone else's text, so it may name only its own data set's files."""
    path = posixpath.normpath(path)
    if path.startswith("/") or ".." in path.split("/"):
        raise ValueError("outside the data set")
    return path


def _bad_card_error(request: Request) -> Exception:
    return request.error(
        f"has a {CARD_NAME} whose `configs:` is not a list of config_name and data_files inside the data set. "
        "Mend it, or give the files as a glob."
    )
