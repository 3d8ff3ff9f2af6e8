"""Find and hash the files of a text data set."""

import hashlib
import logging
from pathlib import Path

import xxhash

from dstrainer.data.folders import list_files
from dstrainer.data.lines import unreadable_file_error
from dstrainer.data.text.file_types import FILE_TYPES
from dstrainer.data.text.options import TextSource
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 5


def find_files(source: TextSource | Path, option: str, *, for_validation: bool = False) -> list[Path]:
    """`path` itself, or the data files under it in the order of their names."""
    path = source if isinstance(source, Path) else Path(source.path).expanduser()
    kinds = ", ".join(FILE_TYPES)
    try:
        if not path.exists():
            raise UserError(f"{option}: {path} does not exist. Give a file ({kinds}) or a folder of them.")
        if not path.is_dir():
            if not _is_data_file(path):
                raise UserError(f"{option}: {path} is not a regular file that ends in {kinds}. Convert or rename it.")
            return [path]
        found = list_files(path)
        files = [file for file in found if _is_data_file(file)]
    except OSError as error:
        raise UserError(f"{option}: cannot read {error.filename}: {error.strerror}.") from None
    others = sorted(set(found) - set(files))
    if others:
        names = ", ".join(str(file.relative_to(path)) for file in others[:_NAMES_SHOWN])
        if len(others) > _NAMES_SHOWN:
            names += ", ..."
        logger.warning("%s: passed over %d file(s) in %s that are not %s: %s", option, len(others), path, kinds, names)
    if not files:
        raise UserError(f"{option}: {path} holds no data file ({kinds}). Give a folder that does.")
    return files


def _is_data_file(path: Path) -> bool:
    """Raises OSError for any entry that cannot be examined, since it may be a link to a folder of data."""
    # A broken link counts as data, so that it is reported when opened and the data set is not silently smaller.
    is_file_or_broken_link = path.is_file() or not path.exists()
    return is_file_or_broken_link and path.suffix.lower() in FILE_TYPES


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise unreadable_file_error(path, error) from None
