"""Arranging documents in packs, from their sizes alone.

Saved states rely on the exact packs that a seed gives. So the draws are `RandomState`'s, which
NumPy never changes, and no sort depends on how it breaks ties.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from .._types import Array, Integers
from .fitting import Fit, best_fit, exact_fit

_NOISE = (0.4, 0.1, 0.02)
"""The amounts of noise in an epoch's fit, tried until one gives the same number of packs."""
_FULL_ENOUGH = 0.995
_PLENTY = 16
"""The documents per distinct size from which exchanging equal ones alone gives new packs."""
_CHUNK = 1 << 18


class PackContents(NamedTuple):
    """The slices of documents that fill some packs. `eos` counts as a document's last token."""

    documents: Integers
    starts: Integers
    counts: Integers
    rows: Integers
    """Which of the packs that were asked for holds each slice."""
    columns: Integers
    """Where in its pack each slice begins."""


class Packs(NamedTuple):
    """One epoch's packs."""

    order: Array
    """The documents, pack after pack."""
    bounds: Integers
    """What finds a pack in `order`, as the `Packing` defines it."""


class Packing(ABC):
    """A way to put the documents that are not empty into `count` packs of `length` tokens."""

    count: int

    def __init__(self, sizes: Array, length: int) -> None:
        self.sizes, self.length = sizes, length

    @abstractmethod
    def arrange(self, seed: int) -> Packs: ...

    @abstractmethod
    def _spans(self, packs: Packs, numbers: Integers) -> tuple[Integers, Integers, Integers | int]:
        """Return where packs start and stop in the order, and where in their first documents."""

    def contents(self, packs: Packs, numbers: Integers) -> PackContents:
        """Return the contents of the packs with these numbers, which must be in range."""
        firsts, stops, skipped = self._spans(packs, numbers)
        rows = np.arange(len(numbers)).repeat(members := stops - firsts)
        heads = members.cumsum() - members
        documents = packs.order[np.arange(len(rows)) + (firsts - heads)[rows]].astype(np.int64)
        starts = np.zeros(len(rows), np.int64)
        starts[heads] = skipped
        counts = self.sizes[documents] - starts
        columns = counts.cumsum() - counts
        columns -= columns[heads][rows]
        counts = np.minimum(counts, self.length - columns)
        return PackContents(documents, starts, counts, rows, columns)

    def _shuffled(self, random: np.random.RandomState) -> Array:
        documents = np.flatnonzero(self.sizes)
        random.shuffle(documents)
        return documents.astype(index_type(len(self.sizes)))


class JoinAndCut(Packing):
    """Shuffled documents end to end, cut every `length` tokens. Only the last pack has room."""

    def __init__(self, sizes: Array, length: int) -> None:
        super().__init__(sizes, length)
        self.count = -(-int(sizes.sum(dtype=np.int64)) // length)

    def arrange(self, seed: int) -> Packs:
        order = self._shuffled(_generator(seed))
        offsets = np.zeros(len(order) + 1, np.int64)
        offsets[1:] = self.sizes[order]
        return Packs(order, offsets.cumsum(out=offsets))

    def _spans(self, packs: Packs, numbers: Integers) -> tuple[Integers, Integers, Integers]:
        offsets, starts = packs.bounds[:-1], numbers * self.length
        firsts = offsets.searchsorted(starts, "right") - 1
        return firsts, offsets.searchsorted(starts + self.length), starts - offsets[firsts]


class BestFit(Packing):
    """Whole documents, by best fit, or by exact fit if that saves packs where much room is left.

    That fixes the number of packs, and gives each document a slot. An epoch deals the slots of
    each size anew. Where few documents share a size, it first fits them again with noise.
    """

    def __init__(self, sizes: Array, length: int) -> None:
        super().__init__(sizes, length)
        distinct, counts = np.unique(sizes, return_counts=True)
        self._problem = distinct[distinct > 0], counts[distinct > 0], length
        self._method, self._fit = best_fit, best_fit(*self._problem, np.zeros)
        packs, needed = self._fit.packs, -(-int(sizes.sum(dtype=np.int64)) // length)
        other = exact_fit(*self._problem, np.zeros) if needed < packs * _FULL_ENOUGH else self._fit
        if other.packs < packs:
            self._method, self._fit = exact_fit, other
        self.count = self._fit.packs

    def _varied(self, random: np.random.RandomState) -> Fit:
        counts = self._problem[1]
        for share in _NOISE if counts.sum() < _PLENTY * len(counts) else ():
            fit = self._method(*self._problem, functools.partial(_noise, random, share))
            if fit.packs == self.count:
                return fit
        return self._fit

    def arrange(self, seed: int) -> Packs:
        random = _generator(seed)
        fit, order = self._varied(random), self._shuffled(random)
        numbers = np.arange(self.count, dtype=order.dtype)
        random.shuffle(numbers)
        pack_of = np.empty_like(order)
        pack_of[_stable_argsort(self.sizes[order])] = fit.slots_by_size(numbers)
        bounds = np.zeros(self.count + 1, np.int64)
        np.bincount(pack_of, minlength=self.count).cumsum(out=bounds[1:])
        return Packs(order[_stable_argsort(pack_of)], bounds)

    def _spans(self, packs: Packs, numbers: Integers) -> tuple[Integers, Integers, int]:
        return packs.bounds[numbers], packs.bounds[numbers + 1], 0


def index_type(largest: int) -> type[np.signedinteger[Any]]:
    return np.int32 if largest < 2**31 else np.int64


def _noise(random: np.random.RandomState, share: float, count: int) -> Array:
    return random.uniform(0, share, count)


def _generator(seed: int) -> np.random.RandomState:
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32])


def _stable_argsort(values: Array) -> Integers:
    """Sort numbers below 2**31 with their places appended, which is several times as fast."""
    keys = values.astype(np.int64)
    keys <<= 32
    for start in range(0, len(keys), _CHUNK):
        keys[start : start + _CHUNK] |= np.arange(start, min(start + _CHUNK, len(keys)))
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys
