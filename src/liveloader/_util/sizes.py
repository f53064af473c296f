"""Numbers of bytes as people write them."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)b?\s*", re.IGNORECASE)


def parse_size(size: Any) -> int | None:
    """Return the bytes that a number or a text such as "8GB" stands for, or else None."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = " kmgt".index(match[2].lower() or " ")
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not 1 <= float(size) < 2**62:
        return None
    return int(float(size))


def spell_size(size: int) -> str:
    """Return a text that `parse_size` reads as at least `size`, and at most a tenth more."""
    power = min(4, (len(str(size)) - 2) // 3) if size > 9 else 0
    return f"{math.ceil(size / 1000**power)}{('B', 'kB', 'MB', 'GB', 'TB')[power]}"
