"""Read the lines of a text file in bounded memory, each with its number for error messages."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path

from dstrainer.data.compression import DAMAGE_ERRORS, open_decompressed
from dstrainer.errors import UserError

MAX_LINE_CHARS = 16_000_000
BLOCK_CHARS = 65_536
# These have rows, and no lines.
_TABLE_SUFFIXES = (".parquet", ".arrow")

# Python decodes a buffer ahead of the line being read. Bad bytes become a lone surrogate, which no decoder gives
# otherwise, and are reported when their own line comes up.
_MARK_BAD_BYTES = "dstrainer.mark_bad_bytes"
_NOT_TEXT = "\0\ud800"


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\ud800", error.end


codecs.register_error(_MARK_BAD_BYTES, _mark_bad_bytes)


def line_error(path: Path, line: int, problem: object) -> UserError:
    unit = "row" if path.suffix.lower() in _TABLE_SUFFIXES else "line"
    return UserError(f"{path}, {unit} {line}: {problem}")


def unreadable_file_error(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.")


def damaged_file_error(path: Path, error: Exception) -> UserError:
    reason = str(error).partition("\n")[0].rstrip(". ")[:200]
    return UserError(
        f"{path} is damaged, cut short or not a {path.suffix} file ({reason}). Download or write it again."
    )


def read_raw_lines(path: Path, encoding: str | None, remedy_if_long: str) -> Iterator[tuple[int, str]]:
    """Yield every line with its number and its line feed."""
    previous_number = 0
    for number, line in line_parts(path, encoding, MAX_LINE_CHARS + 1):
        if number == previous_number or len(line.removesuffix("\n")) > MAX_LINE_CHARS:
            raise line_error(path, number, f"it is longer than {MAX_LINE_CHARS:,} characters. {remedy_if_long}")
        previous_number = number
        yield number, line


def read_lines(path: Path, encoding: str | None, remedy_if_long: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers and without trailing white space."""
    for number, line in read_raw_lines(path, encoding, remedy_if_long):
        stripped = line.rstrip()
        if stripped:
            yield number, stripped


def read_document(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield the text in short parts with their line numbers, without leading blank lines or trailing white space."""
    # White space is held back until more text follows it.
    held: list[str] = []
    held_chars = 0
    started = False
    for number, part in line_parts(path, encoding, BLOCK_CHARS):
        text = part.rstrip()
        if text:
            space = "".join(held)
            if not started:
                # Keep only the first line's indentation.
                space = space.rpartition("\n")[2]
            yield number, space + text
            held = []
            held_chars = 0
            started = True
        trailing_space = part[len(text) :]
        held.append(trailing_space)
        held_chars += len(trailing_space)
        if held_chars > MAX_LINE_CHARS:
            raise line_error(path, number, f"over {MAX_LINE_CHARS:,} characters of white space in a row. Remove them.")


def line_parts(path: Path, encoding: str | None, limit: int) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. A line of more than `limit` characters comes in several parts."""
    number = 1
    starts_line = True
    try:
        with open_decompressed(path) as stream, _as_text(stream, encoding) as file:
            while part := file.readline(limit):
                for character in _NOT_TEXT:
                    if character in part:
                        raise line_error(path, number, _describe_bad_character(character, file.encoding))
                if starts_line:
                    # Files joined with cat keep their byte order marks.
                    part = part.lstrip("\ufeff")
                yield number, part
                starts_line = part.endswith("\n")
                if starts_line:
                    number += 1
    except (OSError, *DAMAGE_ERRORS) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable_file_error(path, error) from None
        raise damaged_file_error(path, error) from None


def _as_text(stream: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek(4)), _MARK_BAD_BYTES)


def _describe_bad_character(character: str, encoding: str) -> str:
    encoding_name = encoding.removesuffix("-sig").upper()
    what = "a zero byte" if character == "\0" else f"bytes that are not valid {encoding_name}"
    return f"it has {what}. Save the file as UTF-8 text, or state its encoding with --task.encoding."
