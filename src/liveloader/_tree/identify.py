"""Telling a library's own code from code that only looks like it."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple


class Unrecognised(Exception):
    """The signal that code must run as the user wrote it. `report()` shows the message."""


KEPT = "kept in the cache"
"""The note on steps whose result the cache holds."""


class Note(NamedTuple):
    """One line of `report()`: a dataset or a transform, and how it runs."""

    step: str
    how: str


def origin(function: Any) -> str:
    """Return where a function was defined, by its globals, which `wraps` cannot forge."""
    module = getattr(function, "__globals__", {}).get("__name__")
    return f"{module}.{getattr(function, '__qualname__', '?')}"


def attribute(dataset: Any, name: str) -> Any:
    """Return an instance attribute, and refuse a property, which could differ at every read."""
    member = getattr(type(dataset), name, None)
    if member is not None and inspect.isdatadescriptor(member):
        raise Unrecognised(f"its {name} is a property")
    if name not in vars(dataset):
        raise Unrecognised(f"it has no {name} of its own")
    return vars(dataset)[name]
