"""Keep results that can be computed again. Without a writable cache, a start is only slower."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash

from dstrainer.utils.atomic_files import write_atomically
from dstrainer.utils.folder_lock import lease


def cache_root(chosen: Path | str | None = None) -> Path:
    chosen = chosen or os.environ.get("DSTRAINER_CACHE")
    root = Path(chosen) if chosen else Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dstrainer"
    return root.expanduser().absolute()


def cache_path(kind: str, *depends_on: object) -> Path:
    return cache_root() / kind / xxhash.xxh3_128_hexdigest(ascii(depends_on).encode())


@contextmanager
def cache_lock(place: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):
            place.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lease(place.with_suffix(".lease")))
        yield


def cache_get(place: Path) -> bytes | None:
    with suppress(OSError):
        content = place.read_bytes()
        if xxhash.xxh3_64_digest(content[8:]) == content[:8]:
            return content[8:]
    return None


def cache_put(place: Path, content: bytes) -> None:
    with suppress(OSError):
        write_atomically(place, xxhash.xxh3_64_digest(content) + content)
