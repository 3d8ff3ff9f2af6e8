"""One clip of a data set, and the files that its name leads to."""

import os
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dstrainer.data.video.captions import TextReader

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg", ".ts", ".wmv", ".flv"}
VIDEO_SUFFIXES |= {".mts", ".m2ts", ".3gp", ".ogv", ".mxf"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"}
MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES
# What other trainers call the column, or the folder, of control videos.
CONTROL_NAMES = ("control", "control_video", "control_path", "control_image")


@dataclass(frozen=True, slots=True)
class Row:
    """One clip of a data set, with one of its captions."""

    # The clip's path as the data set has it.
    name: str
    prompt: str
    # Absolute paths by column. The clip's is under "video".
    files: Mapping[str, str]
    # The absolute path of the image or video that weights its loss.
    mask: str | None = None
    # How many times an epoch it is trained on.
    repeats: int = 1


def is_media(file: Path) -> bool:
    return file.suffix.lower() in MEDIA_SUFFIXES


def caption_beside(file: Path, texts: TextReader) -> str:
    # A dot in the name of a folder of frames starts no suffix.
    stem = file if not is_media(file) and os.path.isdir(file) else file.with_suffix("")  # noqa: PTH112 (takes any name)
    for candidate in map(Path, (f"{stem}.txt", f"{stem}.TXT", f"{file}.txt")):
        if candidate.is_file():
            return normalize_caption(texts.read(candidate))
    return ""


def normalize_caption(caption: str) -> str:
    return unicodedata.normalize("NFC", " ".join(caption.split()))


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/"))


def locate(folder: Path, name: str) -> str:
    """The path that a data set means by `name`. Windows writes backslashes, and macOS decomposes accents."""
    spellings = [name.replace("\\", "/"), name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    # os.path, since pathlib would take most of the time for a long manifest.
    paths = [os.path.join(folder, os.path.expanduser(each)) for each in spellings]  # noqa: PTH111, PTH118
    distinct = list(dict.fromkeys(paths))
    if len(distinct) == 1:
        return distinct[0]
    return next(filter(os.path.exists, distinct), distinct[0])
