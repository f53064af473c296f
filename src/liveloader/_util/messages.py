"""Pieces of error messages and reports."""

from __future__ import annotations

import html
import inspect
import numbers
import operator
import reprlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from .._types import Keys, listed

_SHOWN_KEYS = 32
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


def name_key(key: object) -> str:
    return _short.repr(key)


def name_keys(keys: Keys) -> str:
    shown = ", ".join(name_key(key) for key in listed(keys[:_SHOWN_KEYS]))
    rest = len(keys) - _SHOWN_KEYS
    return f"[{shown}, and {rest} more]" if rest > 0 else f"[{shown}]"


def name_callable(function: object) -> str:
    named = inspect.isroutine(function) or inspect.isclass(function)
    return str(getattr(function if named else type(function), "__name__", "?"))


def html_table(title: str, rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()) -> str:
    """Return an HTML table of escaped cells, with the columns in `numeric` set to the right."""
    lines = [
        "".join(
            f'<td style="text-align:{"right" if column in numeric else "left"};padding:1px 8px">'
            f"{html.escape(cell)}</td>"
            for column, cell in enumerate(row)
        )
        for row in rows
    ]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<p><b>{html.escape(title)}</b></p><table>{body}</table>"


def whole_number(name: str, value: Any) -> int:
    """Return the argument `name` as an int, or raise unless it is a positive integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} should be a positive integer, but got {name}={value!r}")
    return int(value)


def epoch_number(epoch: Any) -> int:
    if isinstance(epoch, bool) or not hasattr(epoch, "__index__") or epoch < 0:
        raise ValueError(f"epoch should be an integer of 0 or more, but got {epoch!r}")
    return operator.index(epoch)


def add_note(error: BaseException, note: str) -> None:
    """Have `note` printed with `error`, which stays the object that it was."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        cause = RuntimeError(note)
        cause.__cause__ = error.__cause__ or error.__context__
        error.__cause__ = cause
