"""Folders that `save_to_disk` of the datasets library has written."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dstrainer.errors import UserError


def saved_splits(folder: Path) -> list[str]:
    """The splits of a saved DatasetDict, each of which is a folder. There are none in any other folder."""
    index = folder / "dataset_dict.json"
    if not index.is_file():
        return []
    return _read_names(index, lambda content: content["splits"])


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def saved_files(folder: Path) -> list[Path]:
    """A saved Dataset's files, in its order. Other Arrow files beside them are caches of `map` and `filter`."""
    names = _read_names(folder / "state.json", lambda content: [file["filename"] for file in content["_data_files"]])
    return [folder / name for name in names]


def _read_names(index: Path, names_in: Callable[[Any], list[str]]) -> list[str]:
    try:
        names = names_in(json.loads(index.read_bytes()))
        if isinstance(names, list) and all(Path(name).name == name != ".." for name in names):
            return names
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise UserError(f"{index} is not as save_to_disk writes it. Save the data set again, or give its files as a glob.")
