"""Find and hash the files of a text data set."""

import dataclasses
import glob
import hashlib
import logging
import os
import re
from itertools import takewhile
from pathlib import Path

import xxhash

from dstrainer.data.folders import list_files
from dstrainer.data.lines import unreadable_file_error
from dstrainer.data.text.file_types import TYPE_NAMES, has_data_suffix
from dstrainer.data.text.options import TextSource
from dstrainer.data.text.sources import card, hub
from dstrainer.data.text.sources.data_files import (
    is_data_file,
    only_data,
    only_tables,
    warn_of_missing_shards,
    without_copies,
)
from dstrainer.data.text.sources.request import Request, listed_files
from dstrainer.data.text.sources.saved import saved_splits
from dstrainer.data.text.sources.splits import choose_split, take_split, warn_of_held_out_names
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)

# Within a name, ** is only *, as in the shell.
_STARS = re.compile(r"\*+")


def find_files(source: TextSource, option: str, *, for_validation: bool = False) -> list[Path]:
    """The files of a source, in the order in which they are read. `option` is the flag that messages name."""
    try:
        request = _read_request(source, option, for_validation)
        path = _expanded(request.name)
        if path.is_dir():
            root, files = path, _folder_files(request, path)
        elif path.exists():
            return [_single_file(request, path)]
        elif _is_glob(request.name):
            root = Path(*takewhile(lambda part: not _is_glob(part), path.parts))
            files = _glob_files(request, root, str(path.relative_to(root)))
        elif hub.is_hub_name(request.name):
            logger.info("%s: there is no %s here, so it is fetched from the Hugging Face hub.", option, request.name)
            root = hub.download(request)
            files = _folder_files(request, root)
        else:
            raise request.error("does not exist. Give a file, a folder, a glob, or org/name of a data set on the hub.")
        files = without_copies(request, root, files)
    except OSError as error:
        raise UserError(f"{option}: cannot read {error.filename}: {error.strerror}.") from None
    warn_of_missing_shards(request, root, files)
    logger.info("%s: took %d file(s) from %s: %s", option, len(files), request.name, listed_files(files, root))
    return files


def _read_request(source: TextSource, option: str, for_validation: bool) -> Request:
    """Take NAME:SPLIT and NAME:SUBSET:SPLIT apart, unless the colons belong to a name on disk."""
    name = source.path
    if not name.strip():
        raise UserError(f"{option} is empty. Give a file, a folder, a glob, or org/name of a data set on the hub.")
    values = {"split": source.split, "subset": source.subset}
    for key in values:
        start, colon, end = name.rpartition(":")
        if not (start and colon) or "/" in end or _is_on_disk(name):
            break
        if end and values[key] not in (None, end):
            raise UserError(f"{option}: {source.path} is also given the {key} {values[key]}. Name the {key} once.")
        values[key] = end or values[key]
        name = start
    return Request(option, name, values["split"], values["subset"], for_validation)


def _expanded(name: str) -> Path:
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _is_on_disk(name: str) -> bool:
    return os.path.lexists(_expanded(name)) or has_data_suffix(Path(name))


def _is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def _single_file(request: Request, path: Path) -> Path:
    if not is_data_file(path):
        raise request.error(f"is not a regular file that ends in {TYPE_NAMES}. Convert or rename it.")
    if request.split or request.subset:
        raise request.error("is one file, which has no splits or subsets. Give it without them.")
    return path


def _folder_files(request: Request, folder: Path) -> list[Path]:
    subset = card.read_subset(request, folder)
    if subset is not None:
        card.warn_of_reader_settings(request, subset)
        if patterns := card.split_patterns(request, subset):
            return _declared_files(request, folder, patterns)
        folder = folder / card.subset_folder(request, subset)
    elif request.subset is not None:
        if Path(request.subset).is_absolute() or not (folder / request.subset).is_dir():
            raise request.error(f"has no subset or folder named {request.subset}. Give one that it has, or none.")
        folder = folder / request.subset

    files = only_data(request, folder, _list_folder(folder))
    if splits := saved_splits(folder):
        split = folder / choose_split(request, splits)
        taken = [file for file in files if file.parent == split]
        if not taken:
            raise request.error(f"lacks the files of its split {split.name}. Save or copy the data set again.")
        return request.keep(taken, files, folder, "that are outside the split")
    files = take_split(request, folder, only_tables(request, folder, files))
    warn_of_held_out_names(request, folder, files)
    return files


def _list_folder(folder: Path) -> list[Path]:
    return list_files(folder, once_per_folder=True, skip_prefixes=("__MACOSX",))


def _matches(folder: Path, pattern: str) -> list[Path]:
    """What a glob matches under the folder, in order and without hidden entries."""
    if not folder.is_dir():
        return []
    if "**" not in pattern:
        return sorted(folder / name for name in glob.glob(pattern, root_dir=folder))  # noqa: PTH207
    from fsspec.utils import glob_translate

    # Unlike Python's glob, the listing stops at loops of links and leaves out what runs have written.
    parts = [part if part == "**" else _STARS.sub("*", part) for part in pattern.split("/")]
    regex = re.compile(glob_translate("/".join(parts)))
    return [file for file in _list_folder(folder) if regex.match(file.relative_to(folder).as_posix())]


def _declared_files(request: Request, folder: Path, patterns: list[str]) -> list[Path]:
    """The files that a card gives to the split."""
    found = []
    for pattern in patterns:
        matches = [path for path in _matches(folder, pattern) if not path.is_dir()]
        if not matches:
            raise request.error(f"lacks {pattern}, which its {card.CARD_NAME} lists. Fetch that, or give a glob.")
        found += matches
    files = only_data(request, folder, found)
    all_data = [file for file in _list_folder(folder) if is_data_file(file)]
    return request.keep(files, all_data, folder, f"that its {card.CARD_NAME} does not give to the split")


def _glob_files(request: Request, root: Path, pattern: str) -> list[Path]:
    """Every data file that matches. If only folders match, the files of each as if it had been named."""
    matches = _matches(root, pattern)
    if not matches:
        raise request.error("matches nothing. Check the pattern; ** stands for folders at any depth.")
    if all(path.is_dir() for path in matches):
        files = []
        for folder in matches:
            files += _folder_files(dataclasses.replace(request, name=str(folder)), folder)
        if len(matches) > 1:
            warn_of_held_out_names(request, root, files)
        return files
    if request.subset is not None:
        raise request.error("matches files, which have no subsets. Give it without one.")

    files = only_data(request, root, matches)
    if request.split is not None:
        return take_split(request, root, files)
    warn_of_held_out_names(request, root, files)
    return files


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise unreadable_file_error(path, error) from None
