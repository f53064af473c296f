"""Type inference for a column of Python values, such as JSON gives."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._types import Array
from .._util.messages import name_key
from .cells import Cells, no_cells, number_cells, untyped_list_cells
from .column_types import EXACT_AS_FLOAT, Type

_NONE = type(None)


def plain_cells(values: Sequence[Any], lines: Sequence[int] | None = None) -> Cells:
    items, kinds = values, set(map(type, values)) - {_NONE}
    if not kinds:
        return no_cells(len(values))
    levels: list[Array] = []
    while kinds == {list}:
        levels.append(np.array([len(item or ()) for item in items]))
        items = list(itertools.chain.from_iterable(filter(None, items)))
        kinds = set(map(type, items)) - {_NONE}
    if not kinds:
        return untyped_list_cells(levels, lambda: values)
    if kinds == {bool} or kinds <= {int, float}:
        if (found := _numbers(items, kinds)) is not None:
            return number_cells(*found, levels, lambda: values)
        votes = 0 if levels else len(values)
        kind = Type("nested" if levels else "text", huge=True, votes=votes)
    elif levels or not kinds <= {str, int, float, bool}:
        kind = Type("bytes" if kinds == {bytes} and not levels else "nested")
    else:
        words = [row for row, value in enumerate(values) if isinstance(value, str | bool)]
        numbers = sum(type(value) in (int, float) for value in values)
        outlier = name_key(values[words[0]]) + (f" on line {lines[words[0]]}" if lines else "")
        kind = Type("text", votes=numbers - len(words), outlier=outlier)
    return Cells(kind, len(values), lambda: values)


def _numbers(items: Sequence[Any], kinds: set[type]) -> tuple[Array, Array | None] | None:
    """Return the numbers and a mask of the missing ones, or None if no dtype holds them exactly."""
    gaps = np.array([item is None for item in items]) if None in items else None
    items = items if gaps is None else [False if item is None else item for item in items]
    if kinds == {int, float} and any(type(x) is int and abs(x) > EXACT_AS_FLOAT for x in items):
        return None
    dtype = float if float in kinds else np.int64 if int in kinds else bool
    try:
        return np.array(items, dtype), gaps
    except OverflowError:
        return None
