"""Labels and ids as flat arrays: of numbers where they all are, and else of hashable objects."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._types import Array, Integers
from .._util.arrays import numbers_of

_SCALARS = (str, bytes, int, float, type(None))


def as_values(given: Any) -> Array:
    """Return a new flat array with an entry for each item of a sequence, tensor or array."""
    if isinstance(given, Tensor):
        given = numbers_of(given)
    if hasattr(given, "__array__"):
        given = np.asarray(given)
        if given.dtype.kind in "biuf" and given.size == len(given):
            return np.array(given).reshape(-1)
        given = given.tolist()
    values = list(given)
    kinds = set(map(type, values))
    if not kinds.issubset(_SCALARS):
        values = [_hashable(value) for value in values]
        kinds = set(map(type, values))
    if kinds == {float}:
        return np.array(values)
    if kinds <= {int, bool}:
        with contextlib.suppress(OverflowError):
            return np.asarray(array.array("q", values))
    return np.fromiter(values, dtype=object, count=len(values))


def _hashable(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):  # a tensor hashes by its address
        return _hashable(value.item() if value.reshape(-1).shape == (1,) else value.tolist())
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value


def joined(parts: Sequence[Array]) -> Array:
    """Concatenate arrays. Integers never pass through floats, which could merge two of them."""
    kinds = {part.dtype.kind for part in parts if len(part)}
    if len(kinds) > 1 and not kinds <= set("bi"):
        return as_values([value for part in parts for value in part.tolist()])
    return np.concatenate([part for part in parts if len(part)] or parts)


def equal_values(first: Array, second: Array) -> Array:
    """Compare two arrays entry by entry. NaN equals NaN, as it does in `factorize`."""
    equal: Array = (first == second) | ((first != first) & (second != second))
    return equal


def is_same(first: Array | None, second: Array | None) -> bool:
    if first is second or first is None or second is None:
        return first is second
    if len(first) != len(second):
        return False
    return bool((first == second).all() or equal_values(first, second).all())


def factorize(values: Array) -> tuple[Integers, int]:
    """Return a code from 0 for each value, and the number of codes. No hash decides a code."""
    if values.dtype == object:
        known: dict[Any, int] = {}
        try:
            numbered = [known.setdefault(v if v == v else np.nan, len(known)) for v in values]
        except TypeError as error:
            raise TypeError(f"Labels and ids must be hashable, but one is not: {error}") from None
        return np.array(numbered, dtype=np.int64), len(known)
    if values.dtype.kind == "i" and len(values):
        lowest = int(values.min())
        if int(values.max()) - lowest < 4 * len(values):  # a table is quicker than sorting
            codes = np.subtract(values, lowest, dtype=np.int64)
            present = np.zeros(codes.max() + 1, dtype=bool)
            present[codes] = True
            if present.all():
                return codes, len(present)
            table = np.cumsum(present) - 1
            return table.take(codes, out=codes, mode="clip"), int(table[-1]) + 1
    distinct, inverse = np.unique(values, return_inverse=True)
    return inverse.astype(np.int64, copy=False), len(distinct)


def sorted_by(codes: Integers, rows: Integers, limit: int) -> tuple[Integers, Integers]:
    """Return `rows`, all below `limit`, sorted by their codes, and the count of each code.

    This overwrites `codes`. Sorting both packed into one number is far quicker than `argsort`.
    """
    bits = limit.bit_length()
    codes <<= bits
    codes |= rows
    codes.sort()
    count = (int(codes[-1]) >> bits) + 1 if len(codes) else 0
    sizes = np.diff(codes.searchsorted(np.arange(count + 1) << bits))
    codes &= (1 << bits) - 1
    return codes, sizes


def spans(starts: Integers, counts: Integers) -> Integers:
    """Concatenate `range(start, start + count)` for each start and count."""
    ends = np.cumsum(counts)
    numbers = np.repeat(starts - ends + counts, counts)
    numbers += np.arange(len(numbers))
    return numbers


def ranks(counts: Integers) -> Integers:
    """Concatenate `range(count)` for each count."""
    return spans(np.zeros_like(counts), counts)
