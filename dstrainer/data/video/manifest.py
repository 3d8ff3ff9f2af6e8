"""The rows of a data set: from a manifest, a folder of clips, or a list of folders."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dstrainer.data.csv_rows import column_name, read_table
from dstrainer.data.json_rows import read_json_values
from dstrainer.data.lines import line_error
from dstrainer.data.video.caption_map import is_caption_map
from dstrainer.data.video.captions import TextReader
from dstrainer.data.video.clip_folder import ClipFolder, read_folder_v1
from dstrainer.data.video.rows import (
    CONTROL_NAMES,
    MEDIA_SUFFIXES,
    Row,
    caption_beside,
    is_media,
    locate,
    normalize_caption,
    normalize_name,
)
from dstrainer.errors import UserError
from dstrainer.version import RUN_VERSION

logger = logging.getLogger(__name__)

_FILE_COLUMNS = ("video", "file_path", "video_path", "path", "file", "file_name", "image", "image_path")
_PROMPT_COLUMNS = ("prompt", "text", "caption")
_MASK_COLUMNS = ("loss_mask", "mask", "mask_path")
_REPEAT_COLUMNS = ("num_repeats", "repeats")
# Spreadsheets and pandas write 3.0 or 3,0.
_WHOLE_NUMBER = re.compile(r"([1-9][0-9]{0,7})([.,]0{1,2})?")

# A row's line number and its cells, under the names that `column_name` gives the columns.
_Cells = tuple[int, Mapping[str, Any]]
ManifestReader = Callable[[Path, TextReader], Iterator[_Cells]]


def _read_csv(path: Path, texts: TextReader) -> Iterator[_Cells]:
    return read_table(path, texts.read(path), _FILE_COLUMNS, _PROMPT_COLUMNS, MEDIA_SUFFIXES)


def _read_json(path: Path, texts: TextReader) -> Iterator[_Cells]:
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
    path: Path,
    *,
    partners: Sequence[str] = (),
    captions: bool = True,
    encoding: str | None = None,
    run_version: int = RUN_VERSION,
) -> list[Row]:
    """Read a manifest, a folder of clips or a single clip.

    `partners` are further columns of files, which are read where the data has them. With `captions`, a clip has a row
    for each of its captions, and clips that have none cause a warning.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a manifest, or a folder of clips.")
    texts = TextReader(encoding)
    if path.is_dir() and run_version < 3:
        rows = read_folder_v1(path, texts)
    elif path.is_dir():
        rows = _read_folder(path, partners, texts, captions=captions)
    elif is_caption_map(path):
        rows = _read_folder(path.parent, partners, texts, captions=captions)
    elif is_media(path):
        rows = [Row(path.name, caption_beside(path, texts), {"video": str(path)})]
    else:
        lines = list(_read_cells(path, texts))
        if run_version < 3:
            lines = _without_later_columns(path, lines, partners)
        rows = _rows_of_manifest(path, lines, partners, texts)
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
        folder = Path(locate(root, name))
        files = {"video": str(folder / "sub_clip.mp4"), "audio": str(folder / "audio.wav")}
        rows.append(Row(name.replace("\\", "/"), caption_beside(folder / "prompt", texts), files))
    return rows


def _read_folder(root: Path, partners: Sequence[str], texts: TextReader, *, captions: bool) -> list[Row]:
    folder = ClipFolder(root, partners, texts)
    rows = folder.loose_rows(captions=captions)
    for manifest in folder.manifests:
        try:
            lines = list(_read_cells(manifest, texts))
            listed = _rows_of_manifest(manifest, lines, partners, texts)
        except UserError as error:
            raise UserError(f"{error} If {manifest.name} is not the list of its folder's clips, rename it.") from None
        folder.warn_of_unlisted(manifest, (cell for _, cells in lines for cell in cells.values()))
        subfolder = manifest.parent.relative_to(root)
        rows += [replace(row, name=str(subfolder / row.name)) for row in listed]
    return folder.with_pairs(rows)


def _warn_of_missing_captions(path: Path, rows: list[Row]) -> None:
    missing = [row.name for row in rows if not row.prompt]
    if missing:
        remedy = f"Give them in a column {' or '.join(_PROMPT_COLUMNS)}, or in a .txt file beside each clip."
        logger.warning(
            "%s: %d of %d clips have no caption, such as %s. %s", path, len(missing), len(rows), missing[0], remedy
        )


def _read_cells(path: Path, texts: TextReader) -> Iterator[_Cells]:
    return MANIFEST_READERS.get(path.suffix.lower(), _read_csv)(path, texts)


def _without_later_columns(path: Path, lines: list[_Cells], partners: Sequence[str]) -> list[_Cells]:
    """Runs from before version 3 read neither masks nor repeats."""
    later = {column for _, cells in lines for column in (*_MASK_COLUMNS, *_REPEAT_COLUMNS) if column in cells}
    later -= set(partners)
    if not later:
        return lines
    message = "This run began without the column %s of %s, and goes on so. A new run uses it."
    logger.warning(message, " and ".join(sorted(later)), path)
    return [(number, {name: cells[name] for name in cells if name not in later}) for number, cells in lines]


def _rows_of_manifest(path: Path, lines: Iterable[_Cells], partners: Sequence[str], texts: TextReader) -> list[Row]:
    entries = [_Line(path, number, cells) for number, cells in lines]
    base = _base_folder(path, entries)
    return [entry.row(base, partners, texts) for entry in entries]


def _base_folder(path: Path, lines: Sequence["_Line"]) -> Path:
    """What the paths start from: the manifest; or if no clip is there, the working directory, as in musubi-tuner."""
    for folder in (path.parent, Path.cwd()):
        if any(os.path.exists(locate(folder, line.name)) for line in lines):  # noqa: PTH110 (takes any name)
            if folder != path.parent:
                logger.warning("%s: no clip is found beside it, so its paths are taken from %s.", path, folder)
            return folder
    return path.parent


@dataclass(slots=True)
class _Line:
    """One row of a manifest, as it is written."""

    path: Path
    number: int
    cells: Mapping[str, Any]

    @property
    def name(self) -> str:
        name = self._first_text(*_FILE_COLUMNS)
        if not name:
            columns = " or ".join(_FILE_COLUMNS)
            raise UserError(f"{self.path}, line {self.number} names no file. Give one under {columns}.")
        return name

    def row(self, base: Path, partners: Sequence[str], texts: TextReader) -> Row:
        name = self.name
        files = {"video": locate(base, name)}
        for column, file_name in self._partner_names(partners).items():
            if file_name:
                files[column] = locate(base, file_name)
        if any(column in self.cells for column in _PROMPT_COLUMNS):
            prompt = normalize_caption(self._first_text(*_PROMPT_COLUMNS))
        else:
            prompt = caption_beside(Path(files["video"]), texts)
        mask = self._mask_name(partners)
        return Row(normalize_name(name), prompt, files, locate(base, mask) if mask else None, self._repeats())

    def _repeats(self) -> int:
        for column in _REPEAT_COLUMNS:
            value = self.cells.get(column)
            if value is None or value == "":
                continue
            if not (number := _WHOLE_NUMBER.fullmatch(str(value).strip())):
                raise line_error(self.path, self.number, f"{column} is {value!r:.60}; it must be a count, 1 or more.")
            return int(number[1])
        return 1

    def _partner_names(self, partners: Sequence[str]) -> dict[str, str]:
        names = {column: self._first_text(column) for column in partners}
        # A column that has a partner's own name goes before the other trainers' names.
        if "control" in partners and not any(column in self.cells for column in partners):
            names["control"] = self._first_text(*CONTROL_NAMES)
        return names

    def _mask_name(self, partners: Sequence[str]) -> str:
        for column in _MASK_COLUMNS:
            # A column of that name may hold the task's paired videos, or something other than files.
            if column not in partners and isinstance(self.cells.get(column), str) and self.cells[column].strip():
                return self._first_text(column)
        return ""

    def _first_text(self, *columns: str) -> str:
        for column in columns:
            value = self.cells.get(column) or ""
            if not isinstance(value, str):
                raise line_error(self.path, self.number, f"{column} is {value!r:.60}; it must be text.")
            if "\0" in value:
                raise line_error(self.path, self.number, f"{column} holds a zero byte. Save the file as UTF-8.")
            if value.strip():
                return value.strip()
        return ""
