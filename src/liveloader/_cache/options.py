from __future__ import annotations

import contextlib
import numbers
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)b?\s*", re.IGNORECASE)
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True, init=False)
class Cache:
    """Where a loader keeps the deterministic beginning of its pipeline, and how much of it.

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
    return given if isinstance(given, Cache) else Cache(_memory() // 4 if given is True else given)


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


def _memory() -> int:
    """The machine's, or its container's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _LIMITS:
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            limits.append(int(file.read()))
    return min(limits)
