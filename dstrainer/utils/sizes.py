"""Sizes as people write and read them. The command line imports this, so it does not import torch."""

import re

from dstrainer.errors import UserError

GIB = 1 << 30
# A bare number below this is in GiB: no machine has so few bytes, or so many GiB.
_LEAST_BYTES = 1 << 20


def parse_size(option: str, text: str | None) -> int | None:
    if text is None:
        return None
    size = 0.0
    if match := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([KMGT])(I?)B?|(B))?", text.strip().upper()):
        size, unit, binary, in_bytes = float(match[1]), *match.groups()[1:]
        if unit:
            size *= (1024 if binary else 1000) ** " KMGT".index(unit)
        elif size < _LEAST_BYTES and not in_bytes:
            size *= GIB
    if size < 1:
        raise UserError(f"--{option} {text[:100]} is not a size. Give one like 24GiB or 80GB.")
    return int(size)


def in_gib(size: float) -> str:
    return f"{size / GIB:,.2f} GiB"
