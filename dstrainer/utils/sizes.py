"""Sizes as people write and read them. The command line imports this, so it does not import torch."""

import re

from dstrainer.errors import UserError

GIB = 1 << 30
_SIZE = re.compile(r"(?P<number>\d{1,20}(?:\.\d{1,20})?) *(?P<unit>(?:(?P<prefix>[KMGT])(?P<binary>I?))?B?)")
_POWERS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}
# A memory size without a unit is in GiB below this: no machine has so few bytes, or so many GiB.
_MIN_MEMORY_BYTES = 1 << 20


def parse_bytes(text: str, *, gib_below: int = 0) -> int:
    """The bytes in a size such as 5GB or 500MiB, or 0 if `text` is not a size.

    A number without a unit is in bytes, or in GiB if it is less than `gib_below`.
    """
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        return 0
    number = float(match["number"])
    if not match["unit"] and number < gib_below:
        return int(number * GIB)
    base = 1024 if match["binary"] else 1000
    return int(number * base ** _POWERS[match["prefix"]])


def parse_size(option: str, text: str | None) -> int | None:
    """The bytes in the value of an option that gives a machine's memory, or None if it was not given."""
    if text is None:
        return None
    size = parse_bytes(text, gib_below=_MIN_MEMORY_BYTES)
    if size < 1:
        raise UserError(f"--{option} {text[:100]} is not a size. Give one like 24GiB or 80GB.")
    return size


def in_gib(size: float) -> str:
    """Format a number of bytes as in `1.50 GiB`."""
    return f"{size / GIB:,.2f} GiB"
