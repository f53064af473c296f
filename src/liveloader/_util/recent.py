"""A least-recently-used cache in a plain dict, which can be pickled with its holder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._types import T


def recent(cache: dict[Any, T], key: Any, make: Callable[[], T], capacity: int) -> T:
    """Return the value of `key`, made anew unless it is among the last `capacity` asked for."""
    value = cache[key] = cache.pop(key) if key in cache else make()
    while len(cache) > capacity:
        del cache[next(iter(cache))]
    return value
