"""Checking that an iterable dataset that is read again gives the samples that it gave before."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._arrays import is_dense

_FIRST = 8
_VALUES, _NUMBERS = 16, 64
"""How many of a sample's values are looked at, and how many numbers of each."""


def is_checked(number: int) -> bool:
    """Whether a sample, counted from 1, gets a checksum: the first few, and each power of two."""
    return number <= _FIRST or not number & (number - 1)


def checks_any(after: int, up_to: int) -> bool:
    """Whether a sample in this range gets a checksum."""
    return after < _FIRST or after.bit_length() < up_to.bit_length()


def checksums(sample: Any) -> list[int]:
    """One for each value in a sample. They are part of the stored format."""
    return [zlib.crc32(text.encode()) for text in itertools.islice(_values(sample), _VALUES)]


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _values(item)
    elif isinstance(value, list | tuple):
        for item in value[:_VALUES]:
            yield from _values(item)
    elif type(value) is Tensor and is_dense(value):
        yield ascii(value.reshape(-1)[:: value.numel() // _NUMBERS + 1].tolist())
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield ascii(value.reshape(-1)[:: value.size // _NUMBERS + 1].tolist())
    elif isinstance(value, str | bytes):
        yield ascii(value[:: len(value) // _NUMBERS + 1])
    else:  # the repr of any other object may hold its address
        yield ascii(value) if type(value) in (int, float, bool) else ""


class ReplayCheck:
    """Compares the samples of a second reading with the checksums of the first.

    Augmentation may differ between the two, so it is enough that one value which varies from sample
    to sample, such as the label, is the same throughout.
    """

    def __init__(self, saved: Sequence[tuple[int, Sequence[int]]]) -> None:
        self._saved = dict(saved)
        columns = enumerate(zip(*self._saved.values(), strict=False))
        self._agreeing = {place for place, column in columns if len(set(column)) > 1}
        if len(saved) == 1:
            self._agreeing = set(range(len(saved[0][1])))

    def differs(self, number: int, found: Sequence[int]) -> bool:
        """True, once, for the sample that shows the two readings to differ."""
        saved = self._saved.get(number)
        if saved is None or not self._agreeing:
            return False
        self._agreeing = {p for p in self._agreeing if p < len(found) and found[p] == saved[p]}
        return not self._agreeing
