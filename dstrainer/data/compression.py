"""Open a file whose name says how it is compressed."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dstrainer.errors import UserError

# What a damaged or truncated stream raises, besides an OSError without a number.
DAMAGE_ERRORS = (EOFError, zlib.error, lzma.LZMAError)


def require_pyarrow(path: Path) -> None:
    if find_spec("pyarrow") is None:
        raise UserError(f"Reading {path} needs the `data` extra: pip install pyarrow")


def _open_zstd(path: Path) -> Any:
    # The zstandard package would read a truncated file to its end without an error.
    require_pyarrow(path)
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def open_decompressed(path: Path) -> io.BufferedReader:
    if decompress := COMPRESSIONS.get(path.suffix.lower()):
        return io.BufferedReader(decompress(path))
    return path.open("rb")


def without_compression(path: Path) -> Path:
    """`a.jsonl` for `a.jsonl.gz`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
