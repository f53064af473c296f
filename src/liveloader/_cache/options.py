"""The `cache=` option, and the parsing of its size."""

from __future__ import annotations

import numbers
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

from .memory import memory_limit

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)b?\s*", re.IGNORECASE)


@dataclass(frozen=True, init=False)
class Cache:
    """The place and the size of a loader's cache for the deterministic prefix of its pipeline.

    Args:
        size: The budget: bytes, or a text such as "8GB" or "512MiB".
        dir: A folder, which outlasts the process. By default the cache is in memory.
    """

    size: int
    dir: str | None

    def __init__(self, size: int | str, dir: str | os.PathLike[str] | None = None) -> None:
        _check_platform()
        if not isinstance(dir, str | os.PathLike | None):
            raise TypeError(f"dir should be a path or None, but got {dir!r}")
        folder = None if dir is None else os.path.abspath(os.path.expanduser(dir))
        vars(self).update(size=_bytes(size), dir=folder)


def _check_platform() -> None:
    if sys.platform == "win32":
        raise NotImplementedError("cache= needs Linux or macOS")


def as_cache(given: Any) -> Cache | None:
    if given is None or given is False:
        return None
    _check_platform()
    size = memory_limit() // 4 if given is True else given
    return given if isinstance(given, Cache) else Cache(size)


def _bytes(size: Any) -> int:
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = " kmgt".index(match[2].lower() or " ")
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not 1 <= float(size) < 2**62:
        raise ValueError(
            f'The size of a cache should be bytes or a text such as "8GB", but got {size!r}. '
            'For a folder, pass Cache("8GB", dir=...).'
        )
    return int(float(size))
