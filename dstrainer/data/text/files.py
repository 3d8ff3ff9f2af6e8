"""Find the files of a text data set, and read their characters in bounded memory."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import xxhash

from dstrainer.data.run_outputs import without_run_outputs
from dstrainer.errors import UserError
from dstrainer.utils.text_encoding import open_text

logger = logging.getLogger(__name__)

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json")
MAX_LINE_CHARS = 16_000_000
_BLOCK_CHARS = 65_536
_NAMES_SHOWN = 5

# Python decodes a buffer ahead of the line being read. Bad bytes become a lone surrogate, which no decoder gives
# otherwise, and are reported when their own line comes up.
_MARK_BAD_BYTES = "dstrainer.mark_bad_bytes"
_NOT_TEXT = re.compile("[\0\ud800]")


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\ud800", error.end


codecs.register_error(_MARK_BAD_BYTES, _mark_bad_bytes)


def line_error(path: Path, line: int, problem: object) -> UserError:
    return UserError(f"{path}, line {line}: {problem}")


def find_files(path: Path, option: str) -> list[Path]:
    """`path` itself, or the data files under it in the order of their names."""
    kinds = ", ".join(SUFFIXES)
    try:
        if not path.exists():
            raise UserError(f"{option}: {path} does not exist. Give a file ({kinds}) or a folder of them.")
        if not path.is_dir():
            if not _is_data_file(path):
                raise UserError(f"{option}: {path} is not a regular file that ends in {kinds}. Convert or rename it.")
            return [path]
        found = list(_walk(path, ancestors=frozenset()))
        files = [file for file in found if _is_data_file(file)]
    except OSError as error:
        raise UserError(f"{option}: cannot read {error.filename}: {error.strerror}.") from None
    if others := [str(file.relative_to(path)) for file in sorted(set(found) - set(files))]:
        names = ", ".join(others[:_NAMES_SHOWN]) + (", ..." if len(others) > _NAMES_SHOWN else "")
        logger.warning("%s: passed over %d file(s) in %s that are not %s: %s", option, len(others), path, kinds, names)
    if not files:
        raise UserError(f"{option}: {path} holds no data file ({kinds}). Give a folder that does.")
    return files


def _is_data_file(path: Path) -> bool:
    # A broken link counts as data, so that it is reported when opened and the data set is not silently smaller.
    return path.suffix.lower() in SUFFIXES and (path.is_file() or not path.exists())


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        return
    names = without_run_outputs(folder, [entry.name for entry in folder.iterdir()])
    for entry in sorted(folder / name for name in names):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry, ancestors | {folder.resolve()})
        else:
            yield entry


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise _unreadable(path, error) from None
    return digest.hexdigest()


def _unreadable(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.")


def _line_parts(path: Path, encoding: str | None, limit: int) -> Iterator[tuple[int, str]]:
    """Each line with its number. A line of more than `limit` characters comes in several parts."""
    number, starts_line = 1, True
    try:
        with open_text(path, encoding, errors=_MARK_BAD_BYTES) as file:
            while part := file.readline(limit):
                if bad := _NOT_TEXT.search(part):
                    taken = file.encoding.removesuffix("-sig").upper()
                    what = "a zero byte" if bad[0] == "\0" else f"bytes that are not valid {taken}"
                    remedy = "Save the file as UTF-8 text, or state its encoding with --task.encoding."
                    raise line_error(path, number, f"it has {what}. {remedy}")
                # Files joined with cat keep their byte order marks.
                yield number, part.lstrip("\ufeff") if starts_line else part
                starts_line = part.endswith("\n")
                number += starts_line
    except OSError as error:
        raise _unreadable(path, error) from None


def read_lines(path: Path, encoding: str | None, remedy_if_long: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers and without white space at their ends."""
    previous = 0
    for number, line in _line_parts(path, encoding, MAX_LINE_CHARS + 1):
        if number == previous or len(line.removesuffix("\n")) > MAX_LINE_CHARS:
            raise line_error(path, number, f"it is longer than {MAX_LINE_CHARS:,} characters. {remedy_if_long}")
        previous = number
        if line := line.rstrip():
            yield number, line


def read_document(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """The text in short parts, each with its line number, without blank lines before it or white space after it."""
    held: list[str] = []
    held_chars, started = 0, False
    for number, part in _line_parts(path, encoding, _BLOCK_CHARS):
        if text := part.rstrip():
            space = "".join(held)
            yield number, (space if started else space.rpartition("\n")[2]) + text
            held, held_chars, started = [], 0, True
        held.append(part[len(text) :])
        held_chars += len(held[-1])
        if held_chars > MAX_LINE_CHARS:
            raise line_error(path, number, f"over {MAX_LINE_CHARS:,} characters of white space in a row. Remove them.")
