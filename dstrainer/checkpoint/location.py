"""Where a checkpoint is: a local path, or a URL for fsspec."""

import re
from pathlib import Path, PurePosixPath

from dstrainer.errors import UserError

# A URL stays a string, since a Path would collapse the two slashes after its scheme.
Location = Path | str

_URL = re.compile(r"[a-z][a-z0-9+]+://")


def parse_location(text: str) -> Location:
    """Turn what a user has typed into a path or a URL.

    A URL loses its repeated and trailing slashes, so that two spellings of one place compare equal.
    """
    if not _URL.match(text):
        return Path(text).expanduser()
    scheme, _, rest = text.partition("://")
    parts = PurePosixPath(rest.lstrip("/")).parts
    if not parts:
        raise UserError(f"The URL {text} names no bucket or folder. Give one, as in s3://bucket/run.")
    root = "/" if scheme == "file" else ""
    return f"{scheme}://{root}{'/'.join(parts)}"


def join(location: Location, name: str) -> Location:
    return location / name if isinstance(location, Path) else f"{location}/{name}"


def resolve(location: Location) -> Location:
    """Make a path absolute and follow its links. A URL is returned as it is."""
    return location.resolve() if isinstance(location, Path) else location
