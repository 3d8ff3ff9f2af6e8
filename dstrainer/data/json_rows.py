"""Read the values of a JSON Lines file, or of a JSON array, each with its line number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dstrainer.data.lines import BLOCK_CHARS, MAX_LINE_CHARS, line_error, line_parts, read_document, read_lines

MAX_DEPTH = 64
_TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels. Flatten the row."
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
    _, first_line = next(read_document(path, encoding), (0, ""))
    read = _read_array if _ARRAY_OF_ROWS.match(first_line) else _read_lines
    yield from read(path, encoding)


def parse_json(text: str) -> Any:
    """The value that a string holds, under the same rules as a row. Raises ValueError."""
    value, end = _decode(text, _skip_space(text, 0))
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def _read_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(path, encoding, "Split the row."):
        try:
            value, end = _decode(line, _skip_space(line, 0))
        except json.JSONDecodeError as error:
            problem = f"not valid JSON ({error.msg}: column {error.colno}). Write one whole JSON object a line."
            raise line_error(path, number, problem) from None
        except ValueError as error:
            raise line_error(path, number, error) from None
        if end < len(line):
            raise line_error(path, number, f"more follows the row, at column {end + 1}. Write one JSON object a line.")
        yield number, value


def _read_array(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    window = _Window(path, encoding)
    window.take("[")
    while not window.take("]"):
        number = window.line
        value = window.take_value()
        if not window.take(",") and window.peek() != "]":
            raise line_error(path, number, "neither ',' nor ']' follows the row that starts here. Mend the array.")
        yield number, value
    number = window.line
    if window.peek():
        raise line_error(path, number, 'more follows the array. Write one object a line, such as {"messages": [...]}.')


class _Window:
    """The next part of a file's text, which grows only until it holds one whole value."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self._parts = line_parts(path, encoding, BLOCK_CHARS)
        self._text = ""
        self._position = 0
        # The line of `_position`.
        self.line = 1

    def peek(self) -> str:
        """Pass over white space, and return the next character, or "" at the end of the file."""
        while True:
            self._move_to(_skip_space(self._text, self._position))
            if self._position < len(self._text) or not self._extend():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        """Pass over the next character if it is that one."""
        found = self.peek() == character
        if found:
            self._position += 1
        return found

    def take_value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._position)
            except json.JSONDecodeError as error:
                self._extend_or_refuse(error)
            except ValueError as error:
                raise line_error(self._path, self.line, error) from None
            else:
                self._move_to(end)
                return value

    def _extend_or_refuse(self, error: json.JSONDecodeError) -> None:
        """The window may end inside the value, so the error stands only when there is no more to read."""
        line = self.line + self._text.count("\n", self._position, error.pos)
        problem = f"not valid JSON ({error.msg.removesuffix(' at')})"
        if len(self._text) - self._position > MAX_LINE_CHARS:
            problem += f", or a row of more than {MAX_LINE_CHARS:,} characters"
        elif self._extend():
            return
        raise line_error(self._path, line, f"{problem}. Mend the array.") from None

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        """Drop what has been taken, and about double the rest. False at the end of the file."""
        parts = [self._text[self._position :]]
        wanted = max(BLOCK_CHARS, len(parts[0]))
        for _, part in self._parts:
            parts.append(part.rstrip() + "\n" if part.endswith("\n") else part)
            wanted -= len(parts[-1])
            if wanted <= 0:
                break
        self._text = "".join(parts)
        self._position = 0
        return len(parts) > 1


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space is not None
    return space.end()


def _decode(text: str, start: int) -> tuple[Any, int]:
    """The value at `start`, and where the text goes on after it. Raises ValueError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    # Counting brackets spares most rows the walk.
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > MAX_DEPTH and _is_deeper(value, MAX_DEPTH):
        raise ValueError(_TOO_DEEP)
    return value, _skip_space(text, end)


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)
