"""Read CSV and TSV files as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dstrainer.data.lines import line_error
from dstrainer.errors import UserError

# How far into a file the header is looked for.
_HEADER_SEARCH_LINES = 20
_HEADER_SEARCH_CHARS = 1 << 16
_DELIMITERS = ",;\t|"


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def column_name(text: str) -> str:
    """A column's name in lower case, with underscores between its words."""
    return "_".join(text.lower().replace("-", " ").split())


def read_table(
    path: Path, text: str, one_of: Collection[str], others: Collection[str], suffixes: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and its cells by column.

    Args:
        path: The file, for messages.
        text: Its content.
        one_of: Column names, of which the header has at least one.
        others: Further names that the header may have.
        suffixes: The suffixes of the files that the rows name. They reveal a quote that is not closed.
    """
    header = _find_header(path, text, one_of, others)
    names = header.names
    for name in names:
        if name and names.count(name) > 1:
            raise line_error(path, header.line, f"the column {name} stands twice. Keep one.")
    try:
        rows = _split_rows(path, text, header, csv.QUOTE_MINIMAL)
        _check_quotes(path, rows, suffixes)
    except UserError:
        if header.delimiter != "\t":
            raise
        # Programs that write TSV seldom quote, so a quotation mark is only text.
        rows = _split_rows(path, text, header, csv.QUOTE_NONE)
    for line, cells in rows:
        if any(cells[len(names) :]):
            remedy = f"Put text that holds {header.delimiter!r} in double quotes."
            raise line_error(path, line, f"{len(cells)} cells under {len(names)} columns. {remedy}")
        repeats_header = list(map(column_name, cells)) == names
        if any(cells) and not repeats_header:
            yield line, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))


def _find_header(path: Path, text: str, one_of: Collection[str], others: Collection[str]) -> _Header:
    """The line and the delimiter that give the most known column names."""
    candidates = []
    first_lines = islice(io.StringIO(text[:_HEADER_SEARCH_CHARS]), _HEADER_SEARCH_LINES)
    for number, line in enumerate(first_lines, 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [column_name(cell) for cell in cells]
            if set(names) & set(one_of):
                candidates.append(_Header(number, delimiter, names))
    if not candidates:
        raise UserError(f"{path} has no header among its first lines. Name the files' column {' or '.join(one_of)}.")
    known_names = {*one_of, *others}
    # The later line wins a tie: a title may have the word "Video" too, and comes first.
    best = max(candidates, key=lambda header: (len(known_names.intersection(header.names)), header.line))
    # A header that is repeated counts where it first stands.
    return next(header for header in candidates if header.delimiter == best.delimiter and header.names == best.names)


def _split_rows(path: Path, text: str, header: _Header, quoting: int) -> list[tuple[int, list[str]]]:
    """The rows after the header, each with the line on which it starts."""
    lines = islice(io.StringIO(text), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    rows = []
    line = header.line + 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise line_error(path, line, f'{error}. Close each quote, and write a " within quotes as "".') from None
    return rows


def _check_quotes(path: Path, rows: list[tuple[int, list[str]]], suffixes: Collection[str]) -> None:
    """Refuse a cell that has a file's suffix after a line break: it has swallowed the next row."""
    any_suffix = "|".join(map(re.escape, suffixes))
    swallowed_row = re.compile(rf"\n.*({any_suffix})\b", re.IGNORECASE)
    for line, cells in rows:
        if any("\n" in cell and swallowed_row.search(cell) for cell in cells):
            raise line_error(path, line, "a quote is not closed until a later row. Close it.")
