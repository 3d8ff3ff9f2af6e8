"""Read the rows of CSV and TSV files, with every cell as text.

This uses Python's csv module, since pyarrow's reader lets a quote that is not closed swallow the later rows.
"""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dstrainer.data.csv_rows import column_name
from dstrainer.data.lines import BLOCK_CHARS, MAX_LINE_CHARS, line_error, read_raw_lines
from dstrainer.data.text.records import RowError
from dstrainer.data.text.rows.read import LAYOUTS
from dstrainer.data.text.rows.values import parsed
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)

_HEADER_SEARCH_LINES = 20
_MAX_NAME_CHARS = 100
_DELIMITERS = ",;\t|"
_LIST_OF_MESSAGES = re.compile(r"""\[\s*(['"]?\{\s*["'](role|content|from)["'])""")
_QUOTING = 'Put a cell in double quotes if it holds a delimiter, a line break or a ", and write that " as "".'


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read_delimited(path: Path, encoding: str | None, delimiter: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with the line on which it starts. `delimiter` is the one to try first."""
    header = _find_header(path, encoding, delimiter)
    if header is None:
        return
    names = header.names
    repeated_headers = []
    for line, cells in _split_rows(path, encoding, header):
        if not "".join(cells).strip():
            continue
        if _is_header(cells, names):
            if list(map(column_name, cells)) != names:
                raise line_error(path, line, "a second header has the columns in another order. Split the file here.")
            repeated_headers.append(line)
            continue
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            raise line_error(path, line, f"{len(cells)} cell(s) under {len(names)} column(s). {_QUOTING}")
        try:
            yield line, _as_row(names, cells)
        except RowError as error:
            raise line_error(path, line, error) from None
    if repeated_headers:
        message = "%s: passed over %d row(s) that repeat the header, the first on line %d."
        logger.warning(message, path, len(repeated_headers), repeated_headers[0])


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    return (line for _, line in read_raw_lines(path, encoding, "Split the row."))


def _find_header(path: Path, encoding: str | None, first_delimiter: str) -> _Header | None:
    """The first line that names the columns of a layout, or None if the file is blank."""
    skipped: list[str] = []
    for number, line in enumerate(_lines(path, encoding), start=1):
        if not line.strip():
            continue
        for delimiter in first_delimiter + _DELIMITERS:
            cells = next(csv.reader([line[:BLOCK_CHARS]], delimiter=delimiter, skipinitialspace=True))
            header = _Header(number, delimiter, [column_name(cell) for cell in cells])
            if any(set(header.names).issuperset(layout) for layout in LAYOUTS):
                _check_header(path, header, skipped)
                return header
        skipped.append(line)
        if len(skipped) == _HEADER_SEARCH_LINES:
            break
    if skipped:
        raise _no_header_error(path, skipped[0])
    return None


def _check_header(path: Path, header: _Header, lines_above: list[str]) -> None:
    for name in header.names:
        if name and header.names.count(name) > 1:
            raise line_error(path, header.line, f"the column {name} stands twice. Keep one.")
    for line in lines_above:
        cells = next(csv.reader([line[:BLOCK_CHARS]], delimiter=header.delimiter))
        # A title is narrower than the table. Otherwise the header is only a row that has such a word.
        if sum(map(bool, cells)) >= len(header.names):
            raise _no_header_error(path, lines_above[0])
    if lines_above:
        logger.warning("%s: passed over what stands above the header on line %d.", path, header.line)


def _no_header_error(path: Path, first_line: str) -> UserError:
    layouts = "; ".join(" and ".join(layout) for layout in LAYOUTS)
    problem = f"{path} starts with {first_line.strip()[:80]!r}, which is no header of text data"
    return UserError(f"{problem}. Name its columns as one of: {layouts}. If it is not data, leave it out.")


def _split_rows(path: Path, encoding: str | None, header: _Header) -> Iterator[tuple[int, list[str]]]:
    lines = islice(_lines(path, encoding), header.line - 1, None)
    # A completion may start with a space, so spaces after delimiters are dropped only if the header has them too.
    is_spaced = f"{header.delimiter} " in next(lines)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        line = header.line + reader.line_num + 1
        # The limit is the whole process's, so others get theirs back between rows.
        usual_limit = csv.field_size_limit(MAX_LINE_CHARS)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise line_error(path, line, f"{error}. {_QUOTING}") from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        yield line, cells


def _is_header(cells: list[str], names: list[str]) -> bool:
    """Whether the cells are the names of the columns, in any order. Files joined with cat keep their headers."""
    return all(len(cell) < _MAX_NAME_CHARS for cell in cells) and sorted(map(column_name, cells)) == sorted(names)


def _as_row(names: list[str], cells: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for index, (name, cell) in enumerate(zip(names, cells, strict=False), start=1):
        row[name or f"column {index}"] = cell
    # A cell cannot be null, so a layout whose cells are all empty is one that this row does not use.
    unused = [layout for layout in LAYOUTS if not any(row.get(key) for key in layout)]
    if len(unused) < len(LAYOUTS):
        for layout in unused:
            row |= {key: None for key in layout if key in row}
    if row.get("completion") and _LIST_OF_MESSAGES.match(row.get("prompt", "")):
        row["prompt"] = parsed(row["prompt"], '"prompt"')
    return row
