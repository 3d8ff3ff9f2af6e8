"""The rows of a data set: from a manifest, a folder of clips, or a list of folders."""

import logging
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrainer.data.csv_rows import column_name, read_table
from dstrainer.data.json_rows import read_json_values
from dstrainer.data.run_outputs import without_run_outputs
from dstrainer.data.video.captions import TextReader
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg", ".ts", ".wmv", ".flv"}
VIDEO_SUFFIXES |= {".mts", ".m2ts", ".3gp", ".ogv", ".mxf"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"}
_MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES
_NOTE_SUFFIXES = {"", ".txt", ".csv", ".tsv", ".json", ".jsonl", ".md"}
_FILE_COLUMNS = ("video", "file_path", "video_path", "path", "file", "file_name", "image")
_PROMPT_COLUMNS = ("prompt", "text", "caption")


@dataclass(frozen=True, slots=True)
class Row:
    """`name` is the clip's path as the data set has it. `files` holds absolute paths, the clip's under `video`."""

    name: str
    prompt: str
    files: Mapping[str, str]


def read_rows(
    path: Path, *, partners: Sequence[str] = (), captions: bool = True, encoding: str | None = None
) -> list[Row]:
    """`partners` are further columns of files, which are read where the manifest has them."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a manifest, or a folder of clips.")
    texts = TextReader(encoding)
    if path.is_dir():
        rows = [
            Row(str(file.relative_to(path)), _caption_beside(file, texts), {"video": str(file)})
            for file in _media(path)
        ]
    elif path.suffix.lower() in _MEDIA_SUFFIXES:
        rows = [Row(path.name, _caption_beside(path, texts), {"video": str(path)})]
    else:
        rows = [_row(path, line, cells, partners, texts) for line, cells in _records(path, texts)]
    if not rows:
        raise UserError(f"{path} holds no clips. Give a manifest with rows, or a folder with videos or images.")
    if captions and (silent := [row.name for row in rows if not row.prompt]):
        remedy = f"Give them in a column {' or '.join(_PROMPT_COLUMNS)}, or in a .txt file beside each clip."
        logger.warning(
            "%s: %d of %d clips have no caption, such as %s. %s", path, len(silent), len(rows), silent[0], remedy
        )
    return rows


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    if not (lines := [line.strip() for line in TextReader(encoding).read(path).split("\n") if line.strip()]):
        raise UserError(f"{path} is empty. Give one entry a line.")
    return lines


def read_speaker_folders(path: Path, encoding: str | None = None) -> list[Row]:
    """Folders with sub_clip.mp4, audio.wav and prompt.txt: those that a file lists, or those within a folder."""
    names = sorted(str(file.parent.relative_to(path)) for file in path.rglob("sub_clip.mp4")) if path.is_dir() else None
    texts = TextReader(encoding)
    rows = []
    for name in names or read_lines(path, encoding):
        folder = Path(_located(path if names else path.parent, name))
        files = {"video": str(folder / "sub_clip.mp4"), "audio": str(folder / "audio.wav")}
        rows.append(Row(name.replace("\\", "/"), _caption_beside(folder / "prompt", texts), files))
    return rows


def _media(folder: Path) -> list[Path]:
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := Path(parent).resolve()) not in visited
        visited.add(real)
        kept = set(without_run_outputs(Path(parent), [*folders, *names])) if is_new else set()
        folders[:] = sorted(name for name in folders if name in kept and not name.startswith((".", "__MACOSX")))
        found += [Path(parent, name) for name in names if name in kept and not name.startswith(".")]
    if others := sorted({file.suffix.lower() for file in found} - _MEDIA_SUFFIXES - _NOTE_SUFFIXES):
        logger.warning(
            "%s: files that end in %s are not read. A manifest can name any video.", folder, ", ".join(others)
        )
    return sorted(file for file in found if file.suffix.lower() in _MEDIA_SUFFIXES)


def _caption_beside(file: Path, texts: TextReader) -> str:
    beside = (file.with_suffix(".txt"), file.with_suffix(".TXT"), file.with_name(f"{file.name}.txt"))
    return next((_tidy(texts.read(each)) for each in beside if each.is_file()), "")


def _tidy(caption: str) -> str:
    return unicodedata.normalize("NFC", " ".join(caption.split()))


def _records(path: Path, texts: TextReader) -> Iterator[tuple[int, Mapping[str, Any]]]:
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        yield from read_table(path, texts.read(path), _FILE_COLUMNS, _PROMPT_COLUMNS, _MEDIA_SUFFIXES)
        return
    for line, value in read_json_values(path, texts.stated_encoding_of(path)):
        if not isinstance(value, dict):
            raise UserError(
                f'{path}, line {line}: a row must be an object, such as {{"video": "a.mp4", "prompt": "..."}}.'
            )
        yield line, {column_name(key): cell for key, cell in value.items()}


def _row(path: Path, line: int, cells: Mapping[str, Any], partners: Sequence[str], texts: TextReader) -> Row:
    def text(*columns: str) -> str:
        for column in columns:
            if not isinstance(value := cells.get(column) or "", str):
                raise UserError(f"{path}, line {line}: {column} is {value!r:.60}; it must be text.")
            if "\0" in value:
                raise UserError(f"{path}, line {line}: {column} holds a zero byte. Save the file as UTF-8.")
            if value.strip():
                return value.strip()
        return ""

    if not (name := text(*_FILE_COLUMNS)):
        raise UserError(f"{path}, line {line} names no file. Give one under {' or '.join(_FILE_COLUMNS)}.")
    named = {"video": name} | {column: text(column) for column in partners}
    files = {column: _located(path.parent, each) for column, each in named.items() if each}
    has_captions = any(column in cells for column in _PROMPT_COLUMNS)
    prompt = _tidy(text(*_PROMPT_COLUMNS)) if has_captions else _caption_beside(Path(files["video"]), texts)
    return Row(unicodedata.normalize("NFC", name.replace("\\", "/")), prompt, files)


def _located(folder: Path, name: str) -> str:
    """Windows writes backslashes, and macOS spells accents apart."""
    # os.path, since pathlib would take most of the time for a long manifest.
    spellings = [name.replace("\\", "/"), name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    paths = list(dict.fromkeys(os.path.join(folder, os.path.expanduser(each)) for each in spellings))  # noqa: PTH111, PTH118
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])
