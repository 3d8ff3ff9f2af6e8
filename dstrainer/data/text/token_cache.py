"""The on-disk cache of tokenised samples.

An entry is one file of four parts:

    tokens   an int32 for each token: its id, or the id's complement (below zero) if it carries no loss.
             Bit 30 is set in the id that starts each later row of a sample of whole rows
    index    for each sample, where its tokens end and their checksum, as two uint64
    summary  JSON
    footer   the summary's length and checksum, as two uint64
"""

import json
import logging
import struct
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from filelock import AcquireReturnProxy, Timeout

from dstrainer.data.text.packing import RowStats
from dstrainer.data.text.records import Tokens
from dstrainer.errors import UserError
from dstrainer.utils.atomic_files import atomic_write
from dstrainer.utils.disk_cache import cache_root
from dstrainer.utils.folder_lock import lease

logger = logging.getLogger(__name__)

# Raise this whenever the same files and tokenizer would give another entry.
FORMAT_VERSION = 1
# An entry up to this size is checked whole when it is opened. Every sample is also checked when it is read.
VERIFY_WHOLE_BYTES = 64 << 20

# A longer wait for another process is logged.
_QUIET_WAIT_SECONDS = 5
_TOKEN = np.dtype("<i4")
_ROW_START = 1 << 30
_PAIR = struct.Struct("<QQ")

# Yields the samples, and counts what became of the rows.
SampleSource = Callable[[RowStats], Iterable[Tokens]]


@dataclass(frozen=True)
class _Summary:
    """Stored as JSON, so the names of the fields are part of the format."""

    samples: int
    tokens: int
    # Of the tokens and the index.
    digest: str
    # The fields of `RowStats` that are not zero or empty.
    tally: dict[str, Any]


class CacheEntry:
    """The samples of one entry, memory-mapped. Raises ValueError if the file is cut or damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        data = np.asarray(np.memmap(path, dtype=np.uint8, mode="r"))
        if len(data) < _PAIR.size:
            raise ValueError("it has no footer")
        length, checksum = _PAIR.unpack(data[-_PAIR.size :].data)
        summary_start = -_PAIR.size - length
        body = data[:summary_start]
        summary_json = data[summary_start : -_PAIR.size]
        if length + _PAIR.size > len(data) or xxhash.xxh3_64_intdigest(summary_json.data) != checksum:
            raise ValueError("its summary is cut or altered")
        summary = _Summary(**json.loads(summary_json.tobytes()))
        token_bytes = summary.tokens * _TOKEN.itemsize
        if len(body) != token_bytes + summary.samples * _PAIR.size:
            raise ValueError("it has the wrong size")
        if len(body) <= VERIFY_WHOLE_BYTES and xxhash.xxh3_128_hexdigest(body.data) != summary.digest:
            raise ValueError("its tokens are altered")
        self.digest = summary.digest
        self.token_count = summary.tokens
        self.stats = RowStats(**summary.tally)
        self._tokens = body[:token_bytes].view(_TOKEN)
        self._index = body[token_bytes:].view("<u8").reshape(-1, 2)

    def __reduce__(self) -> tuple[Callable[[Path, str], "CacheEntry"], tuple[Path, str]]:
        return _reopen, (self.path, self.digest)

    def __len__(self) -> int:
        return len(self._index)

    @property
    def longest(self) -> int:
        ends = self._index[:, 0].astype(np.int64)
        return int(np.diff(ends, prepend=0).max())

    def count_trained(self) -> int:
        """The tokens that carry loss. This reads the whole entry."""
        step = 1 << 22
        trained = sum(
            int((self._tokens[start : start + step] >= 0).sum()) for start in range(0, self.token_count, step)
        )
        # Nothing predicts a sample's first token.
        firsts = np.concatenate([[0], self._index[:-1, 0].astype(np.int64)])
        return trained - int((self._tokens[firsts] >= 0).sum())

    def sample(self, position: int) -> Tokens:
        # Resolves a negative position, and raises IndexError as a list does.
        position = range(len(self))[position]
        start = int(self._index[position - 1, 0]) if position else 0
        end, checksum = self._index[position].tolist()
        stored = np.array(self._tokens[start:end])
        if xxhash.xxh3_64_intdigest(stored.data) != checksum:
            with suppress(OSError):
                self.path.unlink()
            raise UserError(f"The token cache {self.path} is damaged. Run again to rebuild it.")
        trained = stored >= 0
        ids = np.where(trained, stored, ~stored)
        row_starts = np.flatnonzero(ids & _ROW_START).tolist()
        return Tokens((ids & ~_ROW_START).astype(np.int64), trained, tuple(row_starts))


def _reopen(path: Path, digest: str) -> CacheEntry:
    entry = _try_open(path)
    if entry is None or entry.digest != digest:
        raise UserError(f"The token cache {path} was removed or changed during the run. Run again to rebuild it.")
    return entry


def cached_samples(cache_dir: Path | None, key: object, source: SampleSource) -> CacheEntry:
    """The entry for `key`, a JSON value. Of the processes that miss it at once, only one runs `source`."""
    name = xxhash.xxh3_128_hexdigest(json.dumps([FORMAT_VERSION, key]).encode())
    path = cache_root(cache_dir) / "tokens" / f"{name}.tokens"
    # A hit takes no lock, so that a read-only cache works.
    entry = _try_open(path)
    if entry is not None:
        return entry
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _acquire(path.with_suffix(".lease")):
            entry = _try_open(path)
            if entry is not None:
                return entry
            if path.exists():
                logger.warning("The token cache %s is damaged, and is being rebuilt.", path)
            with atomic_write(path, locked=True) as file, tempfile.TemporaryFile(dir=path.parent) as index:
                _write_entry(file, index, source)
            return CacheEntry(path)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {path.parent}: {error.strerror or error}. "
            "Set DSTRAINER_CACHE to a writable folder with room for 4 bytes a token."
        ) from None


def _try_open(path: Path) -> CacheEntry | None:
    try:
        return CacheEntry(path)
    except (OSError, ValueError):
        return None


def _acquire(path: Path) -> AcquireReturnProxy:
    lock = lease(path)
    try:
        return lock.acquire(timeout=_QUIET_WAIT_SECONDS)
    except Timeout:
        logger.info("Waiting for another process to tokenise the same data (it holds %s).", path)
        return lock.acquire()


def _write_entry(file: BinaryIO, index: BinaryIO, source: SampleSource) -> None:
    """Write an entry to `file`. `index` is scratch space that holds the index until all tokens are written."""
    stats = RowStats()
    digest = xxhash.xxh3_128()
    samples = 0
    tokens = 0
    for sample in source(stats):
        ids = sample.ids.astype(_TOKEN)
        ids[list(sample.row_starts)] |= _ROW_START
        stored = np.where(sample.trained, ids, ~ids).tobytes()
        samples += 1
        tokens += len(sample.ids)
        file.write(stored)
        digest.update(stored)
        index.write(_PAIR.pack(tokens, xxhash.xxh3_64_intdigest(stored)))
    index.seek(0)
    while block := index.read(1 << 20):
        file.write(block)
        digest.update(block)
    tally = {name: value for name, value in asdict(stats).items() if value}
    summary = json.dumps(asdict(_Summary(samples, tokens, digest.hexdigest(), tally))).encode()
    file.write(summary + _PAIR.pack(len(summary), xxhash.xxh3_64_intdigest(summary)))
