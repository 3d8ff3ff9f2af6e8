"""Keep results that can be computed again. Without a writable cache, a start is only slower."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash

from dstrainer.utils.atomic_files import write_atomically
from dstrainer.utils.folder_lock import lease

# An entry starts with a checksum of its content.
_CHECKSUM_BYTES = 8


def cache_root(chosen: Path | str | None = None) -> Path:
    """The cache's folder: the one chosen, or DSTRAINER_CACHE, or `dstrainer` in the user's cache folder."""
    chosen = chosen or os.environ.get("DSTRAINER_CACHE")
    root = Path(chosen) if chosen else Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dstrainer"
    return root.expanduser().absolute()


def cache_path(kind: str, *depends_on: object) -> Path:
    """The path of an entry, named by a digest of all that its content depends on."""
    return cache_root() / kind / xxhash.xxh3_128_hexdigest(ascii(depends_on).encode())


@contextmanager
def cache_lock(path: Path) -> Iterator[None]:
    """Let one process at a time compute an entry. If the cache cannot be written to, nothing is locked."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lease(path.with_suffix(".lease")))
        yield


def cache_get(path: Path) -> bytes | None:
    """An entry's content, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum = stored[:_CHECKSUM_BYTES]
    content = stored[_CHECKSUM_BYTES:]
    return content if xxhash.xxh3_64_digest(content) == checksum else None


def cache_put(path: Path, content: bytes) -> None:
    """Store an entry, if the cache can be written to."""
    with suppress(OSError):
        write_atomically(path, xxhash.xxh3_64_digest(content) + content)
