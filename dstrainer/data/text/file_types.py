"""The file types of a text data set, and the reader of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from dstrainer.data.json_rows import read_json_values
from dstrainer.data.lines import read_document, read_lines
from dstrainer.data.text.records import Record, split_document
from dstrainer.data.text.row_formats import parse_rows


class Reader(Protocol):
    """Yields a file's records in order. A reader of rows hands them to `parse_rows`, as `_read_json` does."""

    def __call__(self, path: Path, *, pack: bool, encoding: str | None) -> Iterator[Record]: ...


@dataclass(frozen=True)
class FileType:
    read: Reader
    # Part of the token cache's key, since two readers make different samples of the same bytes. A new type takes a
    # string of its own, such as "parquet". Changing a tag orphans the entries that users have.
    cache_tag: bool | str
    is_plain_text: bool = False


def _read_plain_text(path: Path, *, pack: bool, encoding: str | None) -> Iterator[Record]:
    """With packing the file is one document, and without it each line is one."""
    if pack:
        yield from split_document(path, read_document(path, encoding))
    else:
        for numbered_line in read_lines(path, encoding, "Split it, or turn packing on."):
            yield from split_document(path, [numbered_line])


def _read_json(path: Path, *, pack: bool, encoding: str | None) -> Iterator[Record]:
    return parse_rows(path, read_json_values(path, encoding))


# These two tags are not strings because format version 1 keys its entries by "is it plain text".
_PLAIN_TEXT_TAG = True
_JSON_TAG = False
PLAIN_TEXT = FileType(_read_plain_text, _PLAIN_TEXT_TAG, is_plain_text=True)
_JSON = FileType(_read_json, _JSON_TAG)

# By lower-case suffix. The search of folders and its messages follow this table.
FILE_TYPES: dict[str, FileType] = {
    ".txt": PLAIN_TEXT,
    ".jsonl": _JSON,
    ".ndjson": _JSON,
    ".json": _JSON,
}


def file_type(path: Path) -> FileType:
    return FILE_TYPES[path.suffix.lower()]


def read_records(path: Path, *, pack: bool, encoding: str | None = None) -> Iterator[Record]:
    return file_type(path).read(path, pack=pack, encoding=encoding)
