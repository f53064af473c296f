"""Sharing things out at random, for many owners at once."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .._types import Integers


def share_out(
    totals: Integers, counts: Integers, levels: Iterable[Integers], random: np.random.Generator
) -> Integers:
    """Divide each total among its `counts` takers, raising them towards each level in turn.

    Where a level is out of reach, each taker gets a part in proportion to what it lacks.
    """
    starts = np.cumsum(counts) - counts
    shares, left = np.zeros(counts.sum(), np.int64), totals
    for level in levels:
        lacks = np.maximum(level - shares, 0)
        lacking = np.add.reduceat(lacks, starts)
        given, whole = np.minimum(left, lacking), np.maximum(lacking, 1)
        # Rounding a running sum keeps the total, and the random offset keeps it fair.
        running = np.cumsum(lacks) - np.repeat(np.cumsum(lacking) - lacking, counts)
        part, of, offset = (np.repeat(a, counts) for a in (given, whole, random.integers(whole)))
        shares += (running * part + offset) // of - ((running - lacks) * part + offset) // of
        left = left - given
        if not left.any():
            break
    return shares


def shuffled_within(runs: Integers, random: np.random.Generator) -> Integers:
    """The order that sorts `runs`, with equal ones at random."""
    noise = random.integers(1 << 32, size=len(runs))
    return np.argsort(runs << 32 | noise).astype(np.int64, copy=False)


def deal_seats(counts: Integers, batches: int, random: np.random.Generator) -> Integers:
    """A seat for each of the owners' `counts` groups, with no two of one owner in a batch.

    The groups fill the first seat of every batch in a random order, then the second, and so on.
    Only an owner who spans two such rounds could meet itself.
    """
    ends = np.cumsum(counts)
    width = int(ends[-1]) // batches
    edges = np.arange(width) * batches
    spanning = ends.searchsorted(edges, side="right")
    sharded = random.permuted(np.tile(np.arange(batches), (width, 1)), axis=1)
    sharded_before, to_deal = edges - (ends - counts)[spanning], ends[spanning] - edges
    for seat in np.flatnonzero(sharded_before).tolist():
        free = np.ones(batches, dtype=bool)
        free[sharded[seat - 1, -sharded_before[seat] :]] = False
        first = np.flatnonzero(free[sharded[seat]])[: to_deal[seat]]
        sharded[seat] = np.append(sharded[seat, first], np.delete(sharded[seat], first))
    seats: Integers = (sharded * width + np.arange(width)[:, None]).reshape(-1)
    return seats
