"""What each file of a data set holds. It is remembered, so a later start opens only the files that have changed."""

import json
import logging
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

import xxhash
from tqdm import tqdm

from dstrainer.data.video.decode import Media, VideoInfo, probe
from dstrainer.data.video.manifest import VIDEO_SUFFIXES
from dstrainer.errors import UnreadableSample
from dstrainer.utils.disk_cache import cache_get, cache_lock, cache_path, cache_put

logger = logging.getLogger(__name__)

# Raise this whenever the same file would give other info.
_VERSION = 1
_PLACES, _BYTES_A_PLACE = 16, 1 << 16
_THREADS = 8


@dataclass(frozen=True, slots=True)
class ProbedFile:
    path: str
    info: VideoInfo
    digest: str


def content_digest(path: str) -> str:
    """Of evenly spread parts of a compressed video, where any change moves all that follows; of other files, whole."""
    is_sampled = Path(path).suffix.lower() in VIDEO_SUFFIXES - {".avi"}
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest = xxhash.xxh3_64(str(size).encode())
            for position in range(0, size, max(_BYTES_A_PLACE, size // _PLACES * is_sampled)):
                digest.update(os.pread(file.fileno(), _BYTES_A_PLACE, position))
    except OSError as error:
        raise UnreadableSample(f"{path} cannot be read: {error.strerror}.") from None
    return digest.hexdigest()


def probe_file(path: str) -> ProbedFile:
    return ProbedFile(path, probe(Media(path)), content_digest(path))


def probe_files(data_set: Path, paths: Iterable[str]) -> dict[str, ProbedFile | UnreadableSample]:
    stored = cache_path("clips", _VERSION, str(data_set))
    with cache_lock(stored):
        stamps, memory = {path: _stamp(path) for path in paths}, json.loads(cache_get(stored) or b"{}")
        new = [path for path, stamp in stamps.items() if path not in memory or memory[path][0] != stamp]
        if len(new) > 1000:
            logger.info("Looking into %d new or changed files of %s.", len(new), data_set)
        with ThreadPoolExecutor(_THREADS) as pool:
            outcomes = tqdm(pool.map(_examine_or_fail, new), "Reading headers", len(new), leave=False, disable=None)
            found = dict(zip(new, outcomes, strict=True))
        # A failure is not remembered, since it may pass.
        fresh = {
            p: [stamps[p], each.digest, *astuple(each.info)]
            for p, each in found.items()
            if isinstance(each, ProbedFile)
        }
        if fresh:
            cache_put(stored, json.dumps(memory | fresh).encode())
    return {path: found.get(path) or ProbedFile(path, VideoInfo(*memory[path][2:]), memory[path][1]) for path in stamps}


def _examine_or_fail(path: str) -> ProbedFile | UnreadableSample:
    try:
        return probe_file(path)
    except UnreadableSample as error:
        return error


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 (twice as fast)
    except OSError:
        return ""
    # A copy can keep the time of modification, but not that of the inode's change.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
