"""Find and read files as earlier releases did: all of a folder, and of a row only the keys of its layout."""

import logging
from collections.abc import Iterator
from pathlib import Path

from dstrainer.data.folders import list_files
from dstrainer.data.json_rows import read_json_values
from dstrainer.data.text.file_types import PLAIN_TEXT, FileType
from dstrainer.data.text.records import Record
from dstrainer.data.text.row_formats import parse_rows
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)


def _read_json(path: Path, *, pack: bool, encoding: str | None) -> Iterator[Record]:
    return parse_rows(path, read_json_values(path, encoding))


# These releases key their cache entries by "is it plain text".
_JSON = FileType(_read_json, cache_tag=False)
_FILE_TYPES = {".txt": PLAIN_TEXT, ".jsonl": _JSON, ".ndjson": _JSON, ".json": _JSON}


def file_type(path: Path) -> FileType:
    return _FILE_TYPES[path.suffix.lower()]


def read_records(path: Path, *, pack: bool, encoding: str | None = None) -> Iterator[Record]:
    return file_type(path).read(path, pack=pack, encoding=encoding)


def find_files(path: Path, option: str) -> list[Path]:
    """`path` itself, or the data files under it in the order of their names."""
    kinds = ", ".join(_FILE_TYPES)
    try:
        if not path.exists():
            raise UserError(f"{option}: {path} does not exist. Give a file ({kinds}) or a folder of them.")
        found = list_files(path) if path.is_dir() else [path]
        files = [file for file in found if _is_data_file(file)]
    except OSError as error:
        raise UserError(f"{option}: cannot read {error.filename}: {error.strerror}.") from None
    if not files:
        raise UserError(f"{option}: {path} holds no data file ({kinds}). Give the data that the run began with.")
    if len(files) < len(found):
        logger.warning(
            "%s: passed over %d file(s) in %s that are not %s.", option, len(found) - len(files), path, kinds
        )
    return files


def _is_data_file(path: Path) -> bool:
    # A broken link counts as data, so that it is reported when opened.
    is_file_or_broken_link = path.is_file() or not path.exists()
    return is_file_or_broken_link and path.suffix.lower() in _FILE_TYPES
