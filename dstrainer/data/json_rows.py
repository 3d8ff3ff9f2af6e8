"""Read the values of a JSON Lines file, or of a JSON array, each with its line number."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dstrainer.data.lines import MAX_LINE_CHARS, line_error, read_lines

MAX_DEPTH = 64
_TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels. Flatten the row."
_CONVERT_ARRAY = "Convert a JSON array to one row a line with: jq -c '.[]' FILE.json > FILE.jsonl"
_ARRAY_OF_ROWS = re.compile(r"\s*\[\s*(\{|\]|$)")
_SPACE = re.compile(r"\s*")


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key[:40]!r} occurs twice. Keep one.")
        result[key] = value
    return result


# Not strict: a raw tab inside a string can mean only one thing.
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys, strict=False)


def read_json_values(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yield each row with its line number. The first line tells whether the file is an array or JSON Lines."""
    lines = read_lines(path, encoding, f"Split the row. {_CONVERT_ARRAY}")
    first = next(lines, None)
    if first is None:
        return
    _, first_line = first
    read = _read_array if _ARRAY_OF_ROWS.match(first_line) else _read_lines
    yield from read(path, itertools.chain([first], lines))


def _read_lines(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        value, end = _decode(path, number, line, _skip_space(line, 0))
        if end < len(line):
            raise line_error(path, number, f"more follows the row, at column {end + 1}. Write one JSON object a line.")
        yield number, value


def _read_array(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    text = _join_lines(path, lines)
    # `number` is the line of the position `counted`.
    number = 1
    counted = 0
    position = _skip_space(text, text.index("[") + 1)
    while True:
        number += text.count("\n", counted, position)
        counted = position
        if text.startswith("]", position):
            break
        value, position = _decode(path, number, text, position)
        if not text.startswith((",", "]"), position):
            raise line_error(path, number, "neither ',' nor ']' follows the row that starts here. Mend the array.")
        yield number, value
        if text[position] == ",":
            position = _skip_space(text, position + 1)
    if position + 1 < len(text):
        raise line_error(path, number, 'more follows the array. Write one object a line, such as {"messages": [...]}.')


def _join_lines(path: Path, lines: Iterable[tuple[int, str]]) -> str:
    """Join the lines into one text, in which each keeps its line number."""
    parts = []
    previous_number = 1
    size = 0
    for number, line in lines:
        part = "\n" * (number - previous_number) + line
        parts.append(part)
        previous_number = number
        size += len(part)
        if size > MAX_LINE_CHARS:
            raise line_error(path, number, f"the array is longer than {MAX_LINE_CHARS:,} characters. {_CONVERT_ARRAY}")
    return "".join(parts)


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space is not None
    return space.end()


def _decode(path: Path, number: int, text: str, start: int) -> tuple[Any, int]:
    """The value at `start`, which is on line `number`, and where the text goes on after it."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg}: column {error.colno}). Write one whole JSON object a line."
        raise line_error(path, number + text.count("\n", start, error.pos), problem) from None
    except RecursionError:
        raise line_error(path, number, _TOO_DEEP) from None
    except ValueError as error:
        raise line_error(path, number, error) from None
    # Counting brackets spares most rows the walk.
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > MAX_DEPTH and _is_deeper(value, MAX_DEPTH):
        raise line_error(path, number, _TOO_DEEP)
    return value, _skip_space(text, end)


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)
