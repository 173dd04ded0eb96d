"""Byte sizes as people write and read them."""

from __future__ import annotations

import math
import re
from decimal import Decimal

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(value: object) -> object:
    """Turn `4Gi`, `4GiB`, `1.5 GB` or `4096` into bytes. Units with an `i` are powers of 1,024."""
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value.strip())
    if match is None:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB, 4Gi or 2GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    """Round up to a tenth of a unit, so that a size named in an error is enough when pasted into a flag."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{math.ceil(size * 10 / 1024**power) / 10:g}{unit}"
    return f"{size}B"
