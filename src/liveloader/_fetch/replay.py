"""The check that an iterable dataset, when read again, gives the samples it gave before."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._util.arrays import is_dense

_FIRST = 8
_VALUES, _NUMBERS = 16, 64
"""The number of a sample's values that are checked, and the number of elements of each."""


def is_checked(number: int) -> bool:
    """Return whether a sample, counted from 1, gets a checksum: the first few and powers of 2."""
    return number <= _FIRST or not number & (number - 1)


def checks_any(after: int, up_to: int) -> bool:
    """Return whether a sample in this range gets a checksum."""
    return after < _FIRST or after.bit_length() < up_to.bit_length()


def checksums(sample: Any) -> list[int]:
    """Return a checksum for each value in a sample, odd if discrete. Saved states rely on it."""
    values = itertools.islice(_values(sample), _VALUES)
    return [zlib.crc32(ascii(value).encode()) * 2 + is_discrete for value, is_discrete in values]


def _values(value: Any) -> Iterator[tuple[Any, bool]]:
    """Yield an excerpt of each value, and whether it is discrete like a label, unlike pixels."""
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _values(item)
    elif isinstance(value, list | tuple):
        for item in value[:_VALUES]:
            yield from _values(item)
    elif (type(value) is Tensor and is_dense(value)) or _holds_numbers(value):
        flat = value.reshape(-1)
        numbers = flat[:: len(flat) // _NUMBERS + 1].tolist()
        yield numbers, value.ndim < 2 and float not in map(type, numbers)
    elif isinstance(value, str | bytes):
        yield value[:: len(value) // _NUMBERS + 1], True
    else:  # the repr of any other object may hold its address
        yield value if type(value) in (int, float, bool) else None, type(value) is int


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject


class ReplayCheck:
    """A comparison of the samples of a second reading with the checksums of the first.

    Augmentation may differ between the two, so it is enough that one value which varies from sample
    to sample is the same throughout. Discrete values, such as labels, decide where there are any.
    """

    def __init__(self, saved: Sequence[tuple[int, Sequence[int]]]) -> None:
        self._saved = dict(saved)
        columns = enumerate(zip(*self._saved.values(), strict=False))
        self._agreeing = {place for place, column in columns if len(set(column)) > 1}
        if len(saved) == 1:
            self._agreeing = set(range(len(saved[0][1])))
        self._agreeing = {p for p in self._agreeing if saved[0][1][p] % 2} or self._agreeing

    def differs(self, number: int, found: Sequence[int]) -> bool:
        """Return True, once, for the sample that shows the two readings to differ."""
        saved = self._saved.get(number)
        if saved is None or not self._agreeing:
            return False
        self._agreeing = {p for p in self._agreeing if p < len(found) and found[p] == saved[p]}
        return not self._agreeing
