"""Telling a library's own code from code that only looks like it."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple


class Unrecognised(Exception):
    """This must run as the user wrote it. The message tells why, in `report()`."""


class Note(NamedTuple):
    """How one step runs, for `report()`."""

    step: str
    how: str


def origin(function: Any) -> str:
    """Where a function was defined. `functools.wraps` cannot forge a function's globals."""
    module = getattr(function, "__globals__", {}).get("__name__")
    return f"{module}.{getattr(function, '__qualname__', '?')}"


def getitem_owner(dataset: Any) -> str:
    """The full name of the class whose `__getitem__` a dataset uses."""
    return origin(getattr(type(dataset), "__getitem__", None)).removesuffix(".__getitem__")


def attribute(dataset: Any, name: str) -> Any:
    """A plain attribute of a dataset. A property could give something else at every read."""
    if inspect.isdatadescriptor(getattr(type(dataset), name, None)):
        raise Unrecognised(f"its {name} is a property")
    if name not in vars(dataset):
        raise Unrecognised(f"it has no {name} of its own")
    return vars(dataset)[name]
