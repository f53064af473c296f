"""What a budget allows: which lengths fit, how they are padded, and how many share a batch."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ..._types import Array, Integers
from .buckets import EXCLUDED, Buckets

_MOST_SAMPLES = 1 << 40


def name_number(value: float) -> str:
    return f"{value:.15g}"


def check_numbers(lengths: Array, indices: Integers | None = None) -> None:
    """Raise `ValueError` for a length that is negative, infinite or NaN."""
    if len(lengths) and not 0 <= lengths.min() <= lengths.max() < np.inf:
        place = int(np.argmin((lengths >= 0) & (lengths < np.inf)))
        raise ValueError(
            f"lengths should be finite and not negative, but that of index "
            f"{place if indices is None else indices[place]} is {name_number(lengths[place])}"
        )


class Limits(NamedTuple):
    """The options that decide the shapes of batches."""

    budget: float
    max_samples: int | None
    multiple_of: int
    num_shapes: int | None
    pad_last: bool = False

    @property
    def fills_last(self) -> bool:
        """Whether a short batch repeats its last row, since it has no shape of its own."""
        return self.pad_last or self.num_shapes == 1

    @property
    def longest(self) -> float:
        """The greatest length that fits the budget once it is padded."""
        return self.budget - (self.budget % self.multiple_of if self.multiple_of > 1 else 0)

    def _rounded(self, lengths: Array) -> Array:
        if self.multiple_of == 1:  # which leaves seconds as they are
            return lengths
        rounded: Array = np.ceil(lengths / self.multiple_of) * self.multiple_of
        return rounded

    def check(self, buckets: Buckets, remedy: str) -> None:
        """Raise `ValueError` if a sample that is not excluded is too long for any batch."""
        if len(buckets.tops) and buckets.tops[0] > self.longest:
            indices = np.flatnonzero(buckets.lengths > self.longest)
            indices = indices[buckets.of_sample[indices] != EXCLUDED]
            self.check_lengths(buckets.lengths[indices], indices, remedy)

    def check_lengths(self, lengths: Array, indices: Integers, remedy: str) -> None:
        if not (count := np.count_nonzero(lengths > self.longest)):
            return
        place = int(lengths.argmax())
        length, padded = lengths[place], self._rounded(lengths)[place]
        raise ValueError(
            f"The sample at index {indices[place]} has a length of {name_number(length)}"
            + (f", or {name_number(padded)} with multiple_of" if padded != length else "")
            + f", which is over budget={name_number(self.budget)}. "
            + (f"It is the longest of {count:,} such samples. " if count > 1 else "")
            + f"Use a budget of at least {name_number(padded)}, or {remedy}."
        )

    def widths(self, buckets: Buckets) -> Array:
        """Return the lengths that `num_shapes` pads to, in ascending order.

        They are chosen for the stored lengths, so that edits make no new shapes.
        """
        assert self.num_shapes is not None
        count = self.num_shapes if self.fills_last else self.num_shapes - 1
        stored = buckets.stored
        tops = self._padded_tops(stored)
        may_fit = np.append(tops[1:] < self.longest, True)[: len(tops)]
        chosen = _cheapest_widths(tops[may_fit].tobytes(), stored.counts[may_fit].tobytes(), count)
        widest = max([*chosen[-1:], *self._padded_tops(buckets)[:1]], default=0.0)
        return np.array([*chosen[:-1], widest])

    def padded(self, length: float, buckets: Buckets) -> float:
        """Return the length that a batch with this longest row is padded to."""
        widths = () if self.num_shapes is None else self.widths(buckets)
        return float(next((w for w in widths if w >= length), self._rounded(np.array(length))))

    def _padded_tops(self, buckets: Buckets) -> Array:
        # What is longer than that is excluded.
        tops: Array = np.minimum(self._rounded(buckets.tops), self.longest)
        return tops

    def shapes(self, buckets: Buckets) -> tuple[Integers, Array]:
        """Return the rows and the padded length of a batch that begins in each bucket."""
        widths = self._padded_tops(buckets)
        if self.num_shapes is not None:
            allowed = self.widths(buckets)
            widths = allowed[allowed.searchsorted(widths)]
        # An empty sample still takes a row, so it counts as the shortest that is not empty.
        costs = np.maximum(widths, min(widths[widths > 0], default=1))
        rows = np.floor(np.minimum(self.budget / costs, self.max_samples or _MOST_SAMPLES))
        rows -= rows * costs > self.budget  # the quotient may have been rounded up
        return np.maximum(rows, 1).astype(np.int64), widths


@functools.lru_cache(maxsize=8)
def _cheapest_widths(tops: bytes, counts: bytes, most: int) -> tuple[float, ...]:
    """Choose at most so many of the buckets' tops, such that padding to them costs the least."""
    widths = np.frombuffer(tops)[::-1]
    before = np.append(0, np.frombuffer(counts, np.int64)[::-1].cumsum())
    if len(distinct := np.unique(widths)) <= most:
        return tuple(distinct.tolist())
    # The cost of padding the buckets from each first one to each last one to the last one's top.
    spans = before[None, 1:] - before[:-1, None]
    costs = np.where(spans > 0, spans * widths, np.inf)
    best, firsts = costs[0], []
    for _ in range(most - 1):
        totals = np.append(0, best[:-1])[:, None] + costs
        best = totals.min(axis=0)
        firsts.append(totals.argmin(axis=0))
    lasts = [len(widths) - 1]
    for first in reversed(firsts):
        if first[lasts[-1]]:
            lasts.append(first[lasts[-1]] - 1)
    return tuple(np.unique(widths[lasts]).tolist())
