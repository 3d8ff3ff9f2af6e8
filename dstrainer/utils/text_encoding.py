"""Open text files as people save them."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dstrainer.errors import UserError

MAX_CONFIG_CHARACTERS = 1 << 18


@contextmanager
def open_text(path: Path, encoding: str | None = None, *, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    """Open a file in that encoding, or else in its own form of Unicode. Every line end is read as a line feed."""
    # Opened once, since it may be a pipe.
    with path.open("rb") as file:
        yield io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), errors)


def check_encoding(name: str | None) -> None:
    """Refuse a value of --task.encoding that names no text encoding."""
    try:
        " ".encode(name if name is not None else "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"--task.encoding {name!r} is not an encoding. Give one such as gbk or cp1252.") from None


def read_config_text(path: Path, label: str) -> str:
    """Read the whole of a small file. `label` names it in messages."""
    try:
        with open_text(path) as file:
            text = file.read(MAX_CONFIG_CHARACTERS + 1)
    except OSError as error:
        raise UserError(f"{label} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{label} is not Unicode text. Save it as UTF-8.") from None
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise UserError(f"{label} has more than {MAX_CONFIG_CHARACTERS:,} characters, too many for a config.")
    return text
