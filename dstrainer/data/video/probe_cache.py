"""Probe the files of a data set. The results are cached, so a later start opens only the files that have changed."""

import json
import logging
import os
import stat
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

import xxhash
from tqdm import tqdm

from dstrainer.data.video.decode import Media, VideoInfo, frame_files, probe
from dstrainer.data.video.rows import VIDEO_SUFFIXES
from dstrainer.errors import UnreadableSample
from dstrainer.utils.disk_cache import cache_get, cache_lock, cache_path, cache_put

logger = logging.getLogger(__name__)

# Raise this whenever the same file would give another result.
_VERSION = 1
# A compressed video is hashed by about this many blocks.
_SAMPLED_BLOCKS = 16
_BLOCK_BYTES = 1 << 16
_THREADS = 8


@dataclass(frozen=True, slots=True)
class ProbedFile:
    path: str
    info: VideoInfo
    digest: str


def content_digest(path: str) -> str:
    """A digest of a file's size and content.

    Of a compressed video only evenly spread blocks are hashed, since any change moves all that follows it.
    """
    is_sampled = Path(path).suffix.lower() in VIDEO_SUFFIXES - {".avi"}
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest = xxhash.xxh3_64(str(size).encode())
            stride = max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS) if is_sampled else _BLOCK_BYTES
            for position in range(0, size, stride):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, position))
    except OSError as error:
        raise UnreadableSample(f"{path} cannot be read: {error.strerror}.") from None
    return digest.hexdigest()


def probe_file(path: str) -> ProbedFile:
    media = Media(path)
    info = probe(media)
    if not media.is_folder:
        return ProbedFile(path, info, content_digest(path))
    return ProbedFile(path, info, _joined_digest(map(content_digest, frame_files(media))))


def _joined_digest(parts: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode("\n".join(parts)))


def probe_files(data_set: Path, paths: Iterable[str]) -> dict[str, ProbedFile | UnreadableSample]:
    """Probe the files that are new or changed, and take the others from the data set's cache entry."""
    entry = cache_path("clips", _VERSION, str(data_set))
    with cache_lock(entry):
        stamps = {path: _stamp(path) for path in paths}
        # From each path to a list: its stamp, its digest, and the fields of its `VideoInfo`.
        cached = json.loads(cache_get(entry) or b"{}")
        changed = [path for path, stamp in stamps.items() if path not in cached or cached[path][0] != stamp]
        if len(changed) > 1000:
            logger.info("Looking into %d new or changed files of %s.", len(changed), data_set)
        results = _probe_in_threads(changed)
        updates = {}
        for path, result in results.items():
            # A failure is not cached, since it may be temporary.
            if isinstance(result, ProbedFile):
                updates[path] = [stamps[path], result.digest, *astuple(result.info)]
        if updates:
            cache_put(entry, json.dumps(cached | updates).encode())
    for path in stamps:
        if path not in results:
            _, digest, *info = cached[path]
            results[path] = ProbedFile(path, VideoInfo(*info), digest)
    return results


def _probe_in_threads(paths: list[str]) -> dict[str, ProbedFile | UnreadableSample]:
    with ThreadPoolExecutor(_THREADS) as pool:
        results = tqdm(pool.map(_probe_or_error, paths), "Reading headers", len(paths), leave=False, disable=None)
        return dict(zip(paths, results, strict=True))


def _probe_or_error(path: str) -> ProbedFile | UnreadableSample:
    try:
        return probe_file(path)
    except UnreadableSample as error:
        return error


def _stamp(path: str) -> str:
    """A string that changes whenever the file does, or one of the folder's frames."""
    try:
        status = os.stat(path)  # noqa: PTH116 (twice as fast)
        if stat.S_ISDIR(status.st_mode):
            return _joined_digest(f"{frame} {_stamp(frame)}" for frame in frame_files(Media(path)))
    except (OSError, UnreadableSample):
        return ""
    # A copy can keep the time of modification, but not that of the inode's change.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
