"""Arranging documents in packs, from their sizes alone.

Saved states rely on the exact packs that a seed gives. So the draws are our own or
`RandomState`'s, which NumPy never changes, and no sort depends on how it breaks ties.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from .._types import Array, Integers
from .._util.rng import mix
from .fitting import Fit, best_fit, exact_fit
from .sorting import HALF, LOW_HALF, ReversibleHash, chunks, sorted_keys

_NOISE = (0.4, 0.1, 0.02)
"""The amounts of noise in an epoch's fit, tried until one gives the same number of packs."""
_FULL_ENOUGH = 0.995
_PLENTY = 16
"""The documents per distinct size from which exchanging equal ones alone gives new packs."""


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


class JoinAndCut(Packing):
    """Shuffled documents end to end, cut every `length` tokens. Only the last pack has room."""

    def __init__(self, sizes: Array, length: int) -> None:
        super().__init__(sizes, length)
        self.count = -(-int(sizes.sum(dtype=np.int64)) // length)

    def arrange(self, seed: int) -> Packs:
        hashed = ReversibleHash(seed)
        keys = sorted_keys(self.sizes, hashed, by_size=False)
        order, are_sizes_whole = np.empty(len(keys), np.uint32), self.sizes.itemsize <= 4
        for part in chunks(len(keys)):
            order[part] = hashed.undo(keys[part] >> HALF)
            keys[part] = keys[part] & LOW_HALF if are_sizes_whole else self.sizes[order[part]]
        ends = keys.view(np.int64)
        return Packs(order, ends.cumsum(out=ends))

    def _spans(self, packs: Packs, numbers: Integers) -> tuple[Integers, Integers, Integers]:
        ends, starts = packs.bounds, numbers * self.length
        firsts = ends.searchsorted(starts, "right")
        stops = ends[:-1].searchsorted(starts + self.length) + 1
        return firsts, stops, starts - ends[firsts] + self.sizes[packs.order[firsts]]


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
        by_size, by_pack, of_packs = (ReversibleHash(mix(seed, use)) for use in range(3))
        fit = self._varied(np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32]))
        numbers = of_packs.undo(np.sort(of_packs(np.arange(self.count))))
        slots, keys = fit.slots_by_size(numbers), sorted_keys(self.sizes, by_size, by_size=True)
        for part in chunks(len(keys)):
            keys[part] = slots[part].astype(np.uint64) << HALF | by_pack(by_size.undo(keys[part]))
        keys.sort()
        order = slots  # whose memory is free now
        for part in chunks(len(keys)):
            order[part] = by_pack.undo(keys[part])
        return Packs(order, keys.searchsorted(np.arange(self.count + 1, dtype=np.uint64) << HALF))

    def _spans(self, packs: Packs, numbers: Integers) -> tuple[Integers, Integers, int]:
        return packs.bounds[numbers], packs.bounds[numbers + 1], 0


def _noise(random: np.random.RandomState, share: float, count: int) -> Array:
    return random.uniform(0, share, count)
