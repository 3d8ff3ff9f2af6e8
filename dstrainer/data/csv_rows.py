"""Read CSV and TSV files as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from dstrainer.errors import UserError

_LINES_BEFORE_THE_HEADER = 20


def column_name(text: str) -> str:
    return "_".join(text.lower().replace("-", " ").split())


def read_table(
    path: Path, text: str, one_of: Collection[str], others: Collection[str], suffixes: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line and its cells by column. The header has one of some names, and perhaps others.

    A cell with a file's suffix after a line break has swallowed the next row.
    """
    skipped, delimiter, names = _find_header(path, text, one_of, others)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}, line {skipped}: the column {twice[0]} stands twice. Keep one.")
    try:
        rows = _split(path, text, skipped, delimiter, csv.QUOTE_MINIMAL)
        swallowed = re.compile(rf"\n.*({'|'.join(map(re.escape, suffixes))})\b", re.IGNORECASE)
        for line in (line for line, cells in rows for cell in cells if "\n" in cell and swallowed.search(cell)):
            raise UserError(f"{path}, line {line}: a quote is not closed until a later row. Close it.")
    except UserError:
        if delimiter != "\t":
            raise
        # Programs that write TSV seldom quote, so a quotation mark is only text.
        rows = _split(path, text, skipped, delimiter, csv.QUOTE_NONE)
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells under {len(names)} columns. Put text that holds "
                f"{delimiter!r} in double quotes."
            )
        if any(cells) and list(map(column_name, cells)) != names:
            yield line, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))


def _find_header(path: Path, text: str, one_of: Collection[str], others: Collection[str]) -> tuple[int, str, list[str]]:
    found = []
    for number, line in enumerate(islice(io.StringIO(text[: 1 << 16]), _LINES_BEFORE_THE_HEADER), 1):
        for delimiter in ",;\t|":
            names = list(map(column_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if set(names) & set(one_of):
                found.append((number, delimiter, names))
    if not found:
        raise UserError(f"{path} has no header among its first lines. Name the files' column {' or '.join(one_of)}.")
    # A title may have the word "Video" too, and comes first.
    best = max(found, key=lambda header: (len({*header[2]} & {*one_of, *others}), header[0]))
    return next(header for header in found if header[1:] == best[1:])


def _split(path: Path, text: str, skipped: int, delimiter: str, quoting: int) -> list[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    rows, line = [], skipped + 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f'{path}, line {line}: {error}. Close each quote, and write a " within quotes as "".') from None
    return rows
