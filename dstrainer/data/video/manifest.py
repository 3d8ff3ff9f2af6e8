"""The rows of a data set: from a manifest, a folder of clips, or a list of folders."""

import logging
import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrainer.data.csv_rows import column_name, read_table
from dstrainer.data.folders import list_files
from dstrainer.data.json_rows import read_json_values
from dstrainer.data.lines import line_error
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
    """One clip of a data set."""

    # The clip's path as the data set has it.
    name: str
    prompt: str
    # Absolute paths by column. The clip's is under "video".
    files: Mapping[str, str]


# Yields each row's line number and its cells, under the names that `column_name` gives the columns.
ManifestReader = Callable[[Path, TextReader], Iterator[tuple[int, Mapping[str, Any]]]]


def _read_csv(path: Path, texts: TextReader) -> Iterator[tuple[int, Mapping[str, Any]]]:
    return read_table(path, texts.read(path), _FILE_COLUMNS, _PROMPT_COLUMNS, _MEDIA_SUFFIXES)


def _read_json(path: Path, texts: TextReader) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for line, value in read_json_values(path, texts.stated_encoding_of(path)):
        if not isinstance(value, dict):
            raise line_error(path, line, 'a row must be an object, such as {"video": "a.mp4", "prompt": "..."}.')
        yield line, {column_name(key): cell for key, cell in value.items()}


# By lower-case suffix. A manifest with any other suffix is read as CSV or TSV.
MANIFEST_READERS: dict[str, ManifestReader] = {
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
}


def read_rows(
    path: Path, *, partners: Sequence[str] = (), captions: bool = True, encoding: str | None = None
) -> list[Row]:
    """Read a manifest, a folder of clips or a single clip.

    `partners` are further columns of files, which are read where the manifest has them. With `captions`, clips that
    have none cause a warning.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a manifest, or a folder of clips.")
    texts = TextReader(encoding)
    if path.is_dir():
        rows = [_row_of_file(file, str(file.relative_to(path)), texts) for file in _find_media(path)]
    elif path.suffix.lower() in _MEDIA_SUFFIXES:
        rows = [_row_of_file(path, path.name, texts)]
    else:
        read = MANIFEST_READERS.get(path.suffix.lower(), _read_csv)
        rows = [_row_of_manifest(path, line, cells, partners, texts) for line, cells in read(path, texts)]
    if not rows:
        raise UserError(f"{path} holds no clips. Give a manifest with rows, or a folder with videos or images.")
    if captions:
        _warn_of_missing_captions(path, rows)
    return rows


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The entries of a file that has one on each line."""
    text = TextReader(encoding).read(path)
    stripped = [line.strip() for line in text.split("\n")]
    entries = [line for line in stripped if line]
    if not entries:
        raise UserError(f"{path} is empty. Give one entry a line.")
    return entries


def read_speaker_folders(path: Path, encoding: str | None = None) -> list[Row]:
    """Read folders with sub_clip.mp4, audio.wav and prompt.txt: those that a file lists, or those within a folder."""
    root = path
    names = []
    if path.is_dir():
        names = sorted(str(file.parent.relative_to(path)) for file in path.rglob("sub_clip.mp4"))
    if not names:
        root = path.parent
        names = read_lines(path, encoding)
    texts = TextReader(encoding)
    rows = []
    for name in names:
        folder = Path(_locate(root, name))
        files = {"video": str(folder / "sub_clip.mp4"), "audio": str(folder / "audio.wav")}
        rows.append(Row(name.replace("\\", "/"), _caption_beside(folder / "prompt", texts), files))
    return rows


def _find_media(folder: Path) -> list[Path]:
    files = list_files(folder, once_per_folder=True, skip_unreadable=True, skip_prefixes=("__MACOSX",))
    suffixes = {file.suffix.lower() for file in files}
    unknown = sorted(suffixes - _MEDIA_SUFFIXES - _NOTE_SUFFIXES)
    if unknown:
        logger.warning(
            "%s: files that end in %s are not read. A manifest can name any video.", folder, ", ".join(unknown)
        )
    return [file for file in files if file.suffix.lower() in _MEDIA_SUFFIXES]


def _warn_of_missing_captions(path: Path, rows: list[Row]) -> None:
    missing = [row.name for row in rows if not row.prompt]
    if missing:
        remedy = f"Give them in a column {' or '.join(_PROMPT_COLUMNS)}, or in a .txt file beside each clip."
        logger.warning(
            "%s: %d of %d clips have no caption, such as %s. %s", path, len(missing), len(rows), missing[0], remedy
        )


def _caption_beside(file: Path, texts: TextReader) -> str:
    for candidate in (file.with_suffix(".txt"), file.with_suffix(".TXT"), file.with_name(f"{file.name}.txt")):
        if candidate.is_file():
            return _normalize_caption(texts.read(candidate))
    return ""


def _normalize_caption(caption: str) -> str:
    return unicodedata.normalize("NFC", " ".join(caption.split()))


def _row_of_file(file: Path, name: str, texts: TextReader) -> Row:
    return Row(name, _caption_beside(file, texts), {"video": str(file)})


def _row_of_manifest(
    path: Path, line: int, cells: Mapping[str, Any], partners: Sequence[str], texts: TextReader
) -> Row:
    def first_text(*columns: str) -> str:
        for column in columns:
            value = cells.get(column) or ""
            if not isinstance(value, str):
                raise line_error(path, line, f"{column} is {value!r:.60}; it must be text.")
            if "\0" in value:
                raise line_error(path, line, f"{column} holds a zero byte. Save the file as UTF-8.")
            if value.strip():
                return value.strip()
        return ""

    name = first_text(*_FILE_COLUMNS)
    if not name:
        raise UserError(f"{path}, line {line} names no file. Give one under {' or '.join(_FILE_COLUMNS)}.")
    file_names = {"video": name} | {column: first_text(column) for column in partners}
    files = {}
    for column, file_name in file_names.items():
        if file_name:
            files[column] = _locate(path.parent, file_name)
    if any(column in cells for column in _PROMPT_COLUMNS):
        prompt = _normalize_caption(first_text(*_PROMPT_COLUMNS))
    else:
        prompt = _caption_beside(Path(files["video"]), texts)
    return Row(unicodedata.normalize("NFC", name.replace("\\", "/")), prompt, files)


def _locate(folder: Path, name: str) -> str:
    """The path that a data set means by `name`. Windows writes backslashes, and macOS decomposes accents."""
    spellings = [name.replace("\\", "/"), name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    # os.path, since pathlib would take most of the time for a long manifest.
    paths = [os.path.join(folder, os.path.expanduser(each)) for each in spellings]  # noqa: PTH111, PTH118
    distinct = list(dict.fromkeys(paths))
    if len(distinct) == 1:
        return distinct[0]
    return next(filter(os.path.exists, distinct), distinct[0])
