"""The drawing of negatives from a source as it is at one moment."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from .._kernels.loading import load
from .._tree.blocks import OpenBlocks
from .._tree.field_values import is_same
from .._types import NO_INDICES, Array, Integers
from .._util.rng import mix
from .layout import Fields, PoolLayout
from .options import Negatives

_LINE = 2**52
"""The length to which weights are scaled, to become integers that a float can still hold."""
_PAIRS = np.empty((0, 2), np.int64)
_DRAWS = 0x4E4547
"""A salt that keeps these draws independent of the augmentation of the same positions."""


@functools.cache
def drawing_kernel() -> Callable[..., None]:
    nothing = 0, NO_INDICES, _PAIRS, _PAIRS, *[NO_INDICES] * 4, 0, _PAIRS, *[NO_INDICES] * 3, _PAIRS
    draw: Callable[..., None] = load("negatives", lambda it: it.draw(*nothing)).draw
    return draw


class NegativePool:
    """An immutable pool of rows, laid out on the line that `_kernels/negatives.py` describes."""

    def __init__(
        self, options: Negatives, layout: PoolLayout, excluded: Integers, blocks: OpenBlocks | None
    ) -> None:
        """With `blocks`, the layout and `excluded` go by the numbers of their rows."""
        self._options, self._layout, self._blocks = options, layout, blocks
        self._draw = drawing_kernel()
        self.is_shared, self.count, self.is_own = options.shared, options.k, layout.is_own
        self._weights: Integers | None = None
        self._line, self._total = NO_INDICES, layout.length
        if options.weights is not None or len(excluded):
            given = options.weights
            given = given if given is None or blocks is None else given[blocks.indices()]
            self._weights = _whole_weights(given, layout.length, excluded)
            in_order = self._weights if layout.order is None else self._weights[layout.order]
            self._line = np.append(0, np.cumsum(in_order))
            self._total = int(self._line[-1])
        self._starts, stops = self._on_line(layout.seen_runs)
        widths, counts = stops - self._starts, layout.run_counts
        running = np.cumsum(np.append(0, widths))  # it may wrap round, and its differences not
        self._lengths = running[1:] - np.repeat(running[np.cumsum(counts) - counts], counts)
        self._gaps = self._starts - (self._lengths - widths)

    def _on_line(self, places: Integers) -> Integers:
        return self._line[places] if len(self._line) else places

    def draw(self, seed: int, anchors: Integers, positions: Integers, spares: int) -> Integers:
        """Draw a row of negatives per anchor, or one if shared. It ends in -1 if too few exist."""
        positions = positions[:1] if self.is_shared else positions
        anchors = self._numbers_of(anchors)
        places, _ = self._run(mix(seed, _DRAWS), anchors, positions, self.count + spares)
        rows = self._rows_at(places)
        return rows if self._blocks is None else np.where(rows < 0, rows, self._blocks.at(rows))

    def _numbers_of(self, indices: Integers) -> Integers:
        return indices if self._blocks is None else self._blocks.numbers_of(indices)

    def _rows_at(self, places: Integers) -> Integers:
        order = self._layout.order
        if order is None or not len(order):
            return places
        return order.take(places) if places.min(initial=0) >= 0 else np.append(order, -1)[places]

    def _run(
        self, seed: int, anchors: Integers, positions: Integers, count: int
    ) -> tuple[Integers, Integers]:
        if self.is_shared:
            own = seen = np.zeros((len(positions), 2), np.int64)
        else:
            own, seen = self._on_line(self._layout.own(anchors)), self._layout.seen(anchors)
        taken = np.empty((1 if self._options.replacement else count + 1, 2), np.int64)
        free, places = np.empty_like(positions), np.empty((len(positions), count), np.int64)
        bans = seen, self._starts, self._gaps, self._lengths
        scratch = taken, np.empty(count + 2, np.int64), np.empty(count + 2, np.int64)
        self._draw(seed, positions, own, *bans, self._line, self._total, *scratch, free, places)
        return places, free

    def describe(self, anchors: Integers, drawn: Integers) -> tuple[Integers, Array, Array]:
        """Return the negatives delivered with `anchors`, their log probabilities and their mask."""
        anchors, rows = self._numbers_of(anchors), self._numbers_of(drawn)
        weights = np.ones(rows.shape) if self._weights is None else self._weights[rows]
        if self.is_shared:
            free, mask = np.array(self._total), self._layout.allows(anchors, rows)
        else:
            free, mask = self._run(0, anchors, anchors, 0)[1][:, None], np.ones(rows.shape, bool)
        return drawn, np.log(weights / free).astype(np.float32), mask


class PoolBuilder:
    """A maker of the pools of one set of rows, which keeps all that a change leaves as it is."""

    def __init__(self, options: Negatives, blocks: OpenBlocks | None, *, is_own: bool) -> None:
        self._options, self._blocks, self._is_own = options, blocks, is_own
        self._built: tuple[Fields, PoolLayout, Integers, NegativePool] | None = None

    def pool(self, length: int, fields: Fields, excluded: Integers) -> NegativePool:
        known, layout, was_excluded, pool = self._built or (fields, None, excluded, None)
        if layout is None or layout.length != length or not all(map(is_same, known, fields)):
            layout, pool = PoolLayout(length, fields, is_own=self._is_own), None
        if pool is None or not is_same(was_excluded, excluded):
            pool = NegativePool(self._options, layout, excluded, self._blocks)
        self._built = fields, layout, excluded, pool
        return pool


def _whole_weights(given: Array | None, length: int, excluded: Integers) -> Integers:
    weights = np.ones(length, np.int64) if given is None else given.copy()
    weights[excluded[excluded < length]] = 0
    if given is None or not weights.any():
        return weights.astype(np.int64, copy=False)
    scaled = np.ceil(weights / weights.sum() * (_LINE - length))
    whole: Integers = np.maximum(scaled, weights > 0).astype(np.int64)
    return whole
