"""Each rank's share of a line of blocks, and the order in which the rank reads it.

A block's rows lie on the line in a random order of their own. So what is left of a block, and any
part of it that a rank is given, is one interval of the line: a *piece*. A share is a sequence of
pieces in windows of `blocks_open`, whose pieces take turns in proportion to their sizes. A *slot*
counts through these turns, share after share. Saved states rely on all of this.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._tree.field_values import ranks, spans
from .._types import Array, Integers
from .._util.rng import GOLDEN, mix, scramble
from .block_order import BlockLine

_ROUNDS = 6


class ShuffledLine(BlockLine):
    """A line of blocks whose rows are shuffled within each block."""

    def _order_of(self, sizes: Integers, seed: int) -> Integers:
        """Spread the blocks of each size evenly, so that small ones lie near any end of a share."""
        order = super()._order_of(sizes, seed)
        scales = np.frexp(sizes[order])[1]
        by_scale, counts = order[scales.argsort(kind="stable")], np.bincount(scales)
        chances = (_keys_of(by_scale, mix(seed, 1)) >> 11) * 2.0**-53
        moments = (ranks(counts) + chances) / np.repeat(counts, counts)
        spread: Integers = by_scale[moments.argsort(kind="stable")]
        return spread

    def rows_in(self, places: Integers) -> Integers:
        return super().rows_in(self._shuffled(places, 1))

    def places_of(self, rows: Integers) -> Integers:
        return self._shuffled(super().places_of(rows), -1)

    def _shuffled(self, places: Integers, direction: int) -> Integers:
        blocks = self.blocks_at(places)
        starts = self.edges[blocks]
        keys = _keys_of(blocks, mix(self._seed))
        sizes = self.edges[blocks + 1] - starts
        shuffled: Integers = starts + _permuted(places - starts, sizes, keys, direction)
        return shuffled


def _keys_of(blocks: Integers, seed: int) -> Array:
    keys: Array = scramble(blocks.astype(np.uint64) * np.uint64(GOLDEN) + np.uint64(seed))
    return keys


def _permuted(values: Integers, sizes: Integers, keys: Array, direction: int) -> Integers:
    """Permute each value within its own size, by a Feistel network under its own key."""
    height = np.ceil(np.sqrt(sizes)).astype(np.int64)
    sides = height, -(-sizes // height)
    halves = list(np.divmod(values, sides[1]))
    for number in range(_ROUNDS)[::direction]:
        changed, side = number % 2, sides[number % 2]
        counters = (halves[1 - changed] * _ROUNDS + number).view(np.uint64)
        hashes = scramble(counters * np.uint64(GOLDEN) + keys)
        shifts = (hashes >> 33).view(np.int64) * side >> 31
        moved = halves[changed] + (shifts if direction > 0 else side - shifts)
        halves[changed] = np.where(moved < side, moved, moved - side)
    result: Integers = halves[0] * sides[1] + halves[1]
    if (outside := result >= sizes).any():
        result[outside] = _permuted(result[outside], sizes[outside], keys[outside], direction)
    return result


class Pieces(NamedTuple):
    """Intervals of the line, each within one block."""

    starts: Integers
    stops: Integers
    readers: Integers
    """The rank that has each one open, or -1."""


class Shares:
    """The shares that a table of runs describes.

    A run is an interval of the line and its group. Group `2 * rank` is a window that the rank had
    open when the shares were dealt, and group `2 * rank + 1` is the rest of its share.
    """

    def __init__(self, line: BlockLine, runs: Integers, world_size: int, blocks_open: int) -> None:
        self.runs = runs
        firsts = line.blocks_at(runs[:, 0])
        counts = line.blocks_at(runs[:, 1] - 1) + 1 - firsts
        self._blocks = spans(firsts, counts)
        starts, stops, self._groups = np.repeat(runs, counts, axis=0).T
        self._starts = np.maximum(starts, line.edges[self._blocks])
        self._stops = np.minimum(stops, line.edges[self._blocks + 1])
        self._edges = np.append(0, np.cumsum(self._stops - self._starts))
        group_edges = self._groups.searchsorted(np.arange(2 * world_size + 1))
        self.bounds: Integers = self._edges[group_edges[::2]]
        """The slot at which each share begins, and at which the last ends."""

        # Equal counts, so that no last window is left with one block to mix.
        pieces = np.diff(group_edges)
        windows = -(-pieces // blocks_open)
        group = np.repeat(np.arange(len(pieces)), windows)
        firsts = group_edges[group] + ranks(windows) * pieces[group] // windows[group]
        self._firsts = np.append(firsts, len(self._blocks))
        """The first piece of each window, and the number of pieces."""
        self._window_edges = self._edges[self._firsts]
        self._share_windows = group.searchsorted(np.arange(0, 2 * world_size + 1, 2))
        self._depth = int(np.diff(self._firsts).max(initial=1) - 1).bit_length()

    # A window's pieces are halved again and again. Of the first t turns of two halves, the first
    # half has t * its size // their size.

    def places_at(self, slots: Integers) -> Integers:
        windows = self._window_edges.searchsorted(slots, "right") - 1
        low, high = self._firsts[windows], self._firsts[windows + 1]
        turns = slots - self._edges[low]
        for _ in range(self._depth):
            middle, first, both = self._halves(low, high)
            before, rest = _divided(turns, first, both)
            is_first = rest + first >= both
            turns = np.where(is_first, before, turns - before)
            low, high = np.where(is_first, low, middle), np.where(is_first, middle, high)
        places: Integers = self._starts[low] + turns
        return places

    def slots_of(self, places: Integers) -> Integers:
        """Return the slots of those of the places that are in a share."""
        if not (len(places) and len(self._starts)):
            return places[:0]
        order = self._starts.argsort()
        pieces = order[self._starts[order].searchsorted(places, "right") - 1]
        inside = (self._starts[pieces] <= places) & (places < self._stops[pieces])
        pieces, turns = pieces[inside], (places - self._starts[pieces])[inside]
        for is_first, first, both in reversed(list(self._path_to(pieces))):
            turns, rest = _divided(turns + is_first, both, np.where(is_first, first, both - first))
            turns -= is_first & (rest == 0)
        slots: Integers = self._window_edges[self._windows_of(pieces)] + turns
        return slots

    def rest(self, heads: Integers) -> Pieces:
        """Return what is left once each rank has read its share up to its slot in `heads`."""
        pieces, rank = np.arange(len(self._blocks)), self._groups // 2
        windows = self._windows_of(pieces)
        begin, end = self._window_edges[windows], self._window_edges[windows + 1]
        turns = np.clip(heads[rank], begin, end) - begin
        for is_first, first, both in self._path_to(pieces):
            before, _ = _divided(turns, first, both)
            turns = np.where(is_first, before, turns - before)
        starts, readers = self._starts + turns, np.where(begin <= heads[rank], rank, -1)
        is_left = starts < self._stops
        return Pieces(starts[is_left], self._stops[is_left], readers[is_left])

    def blocks_around(self, slots: Integers, more: int) -> Integers:
        """Return the blocks of a share's windows between two slots, and of `more` on each side."""
        begin, end = self._window_edges.searchsorted(slots, "right").tolist()
        rank = self._groups[self._firsts[begin - 1]] // 2
        lowest, highest = self._share_windows[rank : rank + 2].tolist()
        first, stop = self._firsts[[max(lowest, begin - 1 - more), min(highest, end + more)]]
        return self._blocks[first:stop]

    def _windows_of(self, pieces: Integers) -> Integers:
        return self._firsts.searchsorted(pieces, "right") - 1

    def _halves(self, low: Integers, high: Integers) -> tuple[Integers, Integers, Integers]:
        """Return where some pieces are halved, the size of the first half, and that of both."""
        middle, start = (low + high) >> 1, self._edges[low]
        return middle, self._edges[middle] - start, self._edges[high] - start

    def _path_to(self, pieces: Integers) -> Iterator[tuple[Array, Integers, Integers]]:
        """Yield for each halving whether the pieces are in the first half, and the two sizes."""
        windows = self._windows_of(pieces)
        low, high = self._firsts[windows], self._firsts[windows + 1]
        for _ in range(self._depth):
            middle, first, both = self._halves(low, high)
            is_first = pieces < middle
            yield is_first, first, both
            low, high = np.where(is_first, low, middle), np.where(is_first, middle, high)


def _divided(values: Integers, factor: Integers, divisor: Integers) -> tuple[Integers, Integers]:
    """Return `divmod(values * factor, divisor)`, also where the product overflows."""
    estimate = (values * (factor / divisor)).astype(np.int64)
    error, rest = np.divmod(values * factor - estimate * divisor, divisor)
    return estimate + error, rest
