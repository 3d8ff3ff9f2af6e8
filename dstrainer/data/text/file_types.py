"""The file types of a text data set, and the reader of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from dstrainer.data.compression import COMPRESSIONS, require_pyarrow, without_compression
from dstrainer.data.json_rows import read_json_values
from dstrainer.data.lines import read_document, read_lines
from dstrainer.data.text.records import Record, split_document
from dstrainer.data.text.rows.read import read_rows
from dstrainer.data.text.tables.delimited import read_delimited


class Reader(Protocol):
    """Yields a file's records in order. A reader of rows hands them to `read_rows`, as `_read_json` does."""

    def __call__(self, path: Path, *, pack: bool, encoding: str | None) -> Iterator[Record]: ...


@dataclass(frozen=True)
class FileType:
    read: Reader
    # Part of the token cache's key, since two readers make different samples of the same bytes. Change a tag when
    # its reader's records change.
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
    return read_rows(path, read_json_values(path, encoding))


def _read_csv(path: Path, *, pack: bool, encoding: str | None) -> Iterator[Record]:
    return read_rows(path, read_delimited(path, encoding, ","))


def _read_tsv(path: Path, *, pack: bool, encoding: str | None) -> Iterator[Record]:
    return read_rows(path, read_delimited(path, encoding, "\t"))


def _read_parquet(path: Path, *, pack: bool, encoding: str | None) -> Iterator[Record]:
    require_pyarrow(path)
    from dstrainer.data.text.tables.arrow import read_parquet

    return read_rows(path, read_parquet(path))


def _read_arrow(path: Path, *, pack: bool, encoding: str | None) -> Iterator[Record]:
    require_pyarrow(path)
    from dstrainer.data.text.tables.arrow import read_arrow

    return read_rows(path, read_arrow(path))


# This tag is not a string because earlier releases key their entries by "is it plain text".
PLAIN_TEXT = FileType(_read_plain_text, True, is_plain_text=True)
_JSON = FileType(_read_json, "json")

# By lower-case suffix. The search of folders and its messages follow these tables. Text may be compressed.
_TEXT_TYPES = {
    ".txt": PLAIN_TEXT,
    ".jsonl": _JSON,
    ".ndjson": _JSON,
    ".json": _JSON,
    ".csv": FileType(_read_csv, "csv"),
    ".tsv": FileType(_read_tsv, "tsv"),
}
BINARY_TYPES = {
    ".parquet": FileType(_read_parquet, "parquet"),
    ".arrow": FileType(_read_arrow, "arrow"),
}
FILE_TYPES: dict[str, FileType] = _TEXT_TYPES | BINARY_TYPES
TYPE_NAMES = f"{', '.join(BINARY_TYPES)}, or {', '.join(_TEXT_TYPES)} with or without {', '.join(COMPRESSIONS)}"


def has_data_suffix(path: Path) -> bool:
    return path.suffix.lower() in BINARY_TYPES or without_compression(path).suffix.lower() in _TEXT_TYPES


def bare_name(path: Path) -> str:
    """`a` for `a.jsonl.gz`."""
    return without_compression(path).stem


def file_type(path: Path) -> FileType:
    return FILE_TYPES[without_compression(path).suffix.lower()]


def read_records(path: Path, *, pack: bool, encoding: str | None = None) -> Iterator[Record]:
    return file_type(path).read(path, pack=pack, encoding=encoding)
