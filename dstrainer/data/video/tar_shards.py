"""Videos in tar files (the WebDataset layout), read where they lie."""

import glob
import logging
import math
import re
import tarfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np
import xxhash

from dstrainer.data.video.decode import Media
from dstrainer.data.video.rows import VIDEO_SUFFIXES
from dstrainer.errors import UnreadableSample, UserError
from dstrainer.utils.disk_cache import cache_get, cache_lock, cache_path, cache_put

logger = logging.getLogger(__name__)

MAX_SHARDS = 1_000_000
# A video is held in memory while it is decoded.
MAX_VIDEO_BYTES = 1 << 30

# Raise this whenever the same shard would give another index.
_INDEX_VERSION = 1
_ARCHIVE_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
_COMPRESSION_MAGIC = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_RANGE = re.compile(r"\{(\d{1,12})\.\.(\d{1,12})\}")
# What tarfile raises for a damaged archive. A header can claim any size for the long name that follows it.
_DAMAGE_ERRORS = (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError)


def find_shards(name: str, option: str) -> list[Path]:
    """The shards that a file, a folder, a `*` pattern or a `{000..099}` range names; none if it names other data."""
    path = Path(name).expanduser().absolute()
    if path.is_dir():
        return sorted(file for file in path.iterdir() if _is_archive(file.name) and not file.name.startswith("."))
    if not _is_archive(path.name):
        return []
    if path.exists():
        return [path]
    shards: list[Path] = []
    for pattern in _expand_ranges(str(path), option):
        found = sorted(glob.glob(pattern))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        if not found:
            raise UserError(f"{option}: there is no {pattern}. Check the path, or narrow the range.")
        shards += map(Path, found)
    return shards


def _is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_SUFFIXES)


def _expand_ranges(pattern: str, option: str) -> Iterator[str]:
    """Yield the pattern with each combination of its ranges' numbers, padded to the width of their lower bounds."""
    # The text before the first range, and then for each range its two bounds and the text after it.
    head, *parts = _RANGE.split(pattern)
    lows = parts[0::3]
    highs = parts[1::3]
    tails = parts[2::3]
    ranges = [range(int(low), int(high) + 1) for low, high in zip(lows, highs, strict=True)]
    if not 0 < math.prod(map(len, ranges)) <= MAX_SHARDS:
        raise UserError(f"{option}: the ranges in {pattern} must rise, and name at most {MAX_SHARDS:,} shards.")
    for numbers in product(*ranges):
        name = head
        for number, low, tail in zip(numbers, lows, tails, strict=True):
            name += str(number).zfill(len(low)) + tail
        yield name


class Shards:
    """The videos of some shards, by number. Only the offset of each one's header is kept: 8 bytes a video."""

    def __init__(self, paths: Sequence[Path], option: str) -> None:
        self._paths = list(paths)
        indices = [_index(path, option) for path in paths]
        self._headers = np.concatenate(indices)
        self._ends = np.cumsum([len(index) for index in indices])
        empty = [path for path, index in zip(paths, indices, strict=True) if len(index) == 0]
        if empty:
            problem = f"{option}: {len(empty)} of {len(paths)} shard(s), such as {empty[0]}, hold no video"
            if len(empty) == len(paths):
                raise UserError(f"{problem}. A video's name ends in one of {', '.join(sorted(VIDEO_SUFFIXES))}.")
            logger.warning("%s.", problem)

    def __len__(self) -> int:
        return len(self._headers)

    def digest(self) -> str:
        """A digest that follows from the sizes of the members, so it stays the same if the shards are moved."""
        return xxhash.xxh3_64_hexdigest(self._headers.tobytes() + self._ends.tobytes())

    def read(self, number: int) -> Media:
        path = self._paths[int(np.searchsorted(self._ends, number, side="right"))]
        try:
            with path.open("rb") as file:
                file.seek(int(self._headers[number]))
                archive = tarfile.TarFile(fileobj=file)
                member = archive.next()
                if member is None or not member.isfile():
                    raise tarfile.ReadError("it has changed since the run began")
                name = f"{member.name!r} in {path}"
                if member.size > MAX_VIDEO_BYTES:
                    raise UnreadableSample(f"{name} is larger than {MAX_VIDEO_BYTES >> 20} MiB. Cut it into clips.")
                return Media(name, archive.extractfile(member).read())  # type: ignore[union-attr]
        except (OSError, *_DAMAGE_ERRORS) as error:
            raise UnreadableSample(f"{path} cannot be read at byte {self._headers[number]}: {error}.") from None


def _index(path: Path, option: str) -> np.ndarray:
    """The offsets of the videos' headers. They are cached, since finding them takes a seek for each member."""
    try:
        status = path.stat()
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        entry = cache_path("shards", _INDEX_VERSION, str(path.resolve()), stamp)
        with cache_lock(entry):
            content = cache_get(entry)
            if content is None:
                with path.open("rb") as file:
                    headers = _scan(file, f"{option}: {path}")
                content = np.array(headers, dtype="<i8").tobytes()
                cache_put(entry, content)
    except OSError as error:
        raise UserError(f"{option}: {path} cannot be read: {error.strerror or error}.") from None
    return np.frombuffer(content, dtype="<i8")


def _scan(file: BinaryIO, label: str) -> list[int]:
    if file.read(8).startswith(_COMPRESSION_MAGIC):
        raise UserError(f"{label} is compressed, so its videos cannot be read in place. Decompress it to a .tar.")
    headers: list[int] = []
    files: dict[str, int] = {}
    try:
        for member in _members(file):
            if member.isfile():
                files[member.name] = member.offset
            if not _is_video(member.name) or member.isdir():
                continue
            # tar stores the second name of a file as a link to the first.
            header = files.get(member.linkname if member.islnk() else member.name)
            if header is None:
                raise UserError(f"{label} holds only a link for {member.name!r}. Pack it again with tar --dereference.")
            headers.append(header)
    except _DAMAGE_ERRORS as error:
        raise UserError(
            f"{label} is not a tar file, or is cut or damaged after {len(headers)} video(s): {error}. "
            "Copy it again, or leave it out."
        ) from None
    return headers


def _members(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """Yield the members of all archives in the file, and raise if one does not end properly.

    tarfile alone stops in silence at a damaged header, at a cut, and where `cat` has joined two archives.
    """
    start = 0
    while True:
        file.seek(start)
        archive = tarfile.TarFile(fileobj=file)
        while member := archive.next():
            if member.size < 0:
                raise tarfile.ReadError("a member has a negative size")
            yield member
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != tarfile.NUL * tarfile.BLOCKSIZE:
            raise tarfile.ReadError(f"byte {archive.offset} is neither a header nor the archive's end")
        # Skip the zero padding. Whatever follows it is another archive.
        while block := file.read(tarfile.BLOCKSIZE):
            if any(block):
                break
        if not block:
            return
        start = file.tell() - len(block)


def _is_video(name: str) -> bool:
    # macOS adds a hidden twin of each file.
    path = PurePosixPath(name)
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.name.startswith(".")
