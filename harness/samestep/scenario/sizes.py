"""Amounts of memory, as people write them."""

from __future__ import annotations

import re
from decimal import Decimal

_UNITS = {
    f"{prefix}{binary}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for binary, base in (("i", 1024), ("", 1000))
}
_SIZE = re.compile(r"(\d{1,12}(?:\.\d{1,12})?) ?([a-z]+)", re.ASCII)


def bytes_in(size: object) -> int:
    """Return the number of bytes in a size such as `8GiB` or `500 MB`. A number without a unit is refused."""
    parts = _SIZE.fullmatch(str(size).strip().lower())
    if not parts or parts[2] not in _UNITS:
        raise ValueError(f"expected a number and a unit, such as 8GiB, 512MiB or 24GB, not {size!r}")
    count = int(Decimal(parts[1]) * _UNITS[parts[2]])
    if not count:
        raise ValueError(f"must be more than zero bytes, not {size!r}")
    return count


def as_size(value: object) -> str | None:
    """Validate a size, and keep the user's spelling of it for ids and messages."""
    if value is None:
        return None
    bytes_in(value)
    return str(value).strip()
