"""diffusion-pipe's captions.json: an object from each file's name to its captions."""

import json
import re
from pathlib import Path
from typing import Any

from dstrainer.data.json_rows import parse_json
from dstrainer.data.lines import line_error, unreadable_file_error
from dstrainer.data.video.captions import TextReader
from dstrainer.data.video.rows import is_media, locate, normalize_caption
from dstrainer.errors import UserError

CAPTION_MAP = "captions.json"
_FORM = 'Write it as {"a.mp4": ["a caption", "another"]}.'
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
_OPENING_BYTES = 1 << 12


def opening_of(path: Path) -> str:
    """The start of a JSON file, which tells a list of rows from an object."""
    try:
        with path.open("rb") as file:
            start = file.read(_OPENING_BYTES)
    except OSError as error:
        raise unreadable_file_error(path, error) from None
    return start.decode(json.detect_encoding(start), "ignore").lstrip()


def is_caption_map(path: Path) -> bool:
    """A manifest may have the same name, but its first key is a column and not a file."""
    if path.name.lower() != CAPTION_MAP:
        return False
    first_key = _FIRST_KEY.match(opening_of(path))
    return first_key is not None and is_media(Path(first_key[1]))


def read_caption_map(path: Path, texts: TextReader) -> dict[Path, list[str]]:
    """The captions that are not blank, by the path that their key names."""
    try:
        entries = parse_json(texts.read(path))
    except json.JSONDecodeError as error:
        raise line_error(path, error.lineno, f"not valid JSON ({error.msg.removesuffix(' at')}). {_FORM}") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    if not isinstance(entries, dict):
        raise UserError(f"{path} is not a JSON object. {_FORM}")
    captions: dict[Path, list[str]] = {}
    for name, value in entries.items():
        file = Path(locate(path.parent, name.strip()))
        captions.setdefault(file, []).extend(_captions_in(path, name, value))
    return captions


def _captions_in(path: Path, name: str, value: object) -> list[str]:
    if value is None:
        return []
    items: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and "\0" not in item for item in items):
        raise UserError(f"{path}: {name!r:.80} has {value!r:.60}, which is not text. {_FORM}")
    return [normalize_caption(item) for item in items if item.strip()]
