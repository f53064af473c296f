"""Random apportionment and assignment of slots, for many owners at once."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .._types import Integers


def apportion(
    totals: Integers, counts: Integers, levels: Iterable[Integers], random: np.random.Generator
) -> Integers:
    """Divide each total among its `counts` takers, raising them towards each level in turn.

    Where a level is out of reach, each taker gets a part in proportion to what it lacks.
    """
    starts = np.cumsum(counts) - counts
    quotas, left = np.zeros(counts.sum(), np.int64), totals
    for level in levels:
        lacks = np.maximum(level - quotas, 0)
        lacking = np.add.reduceat(lacks, starts)
        given, whole = np.minimum(left, lacking), np.maximum(lacking, 1)
        # Rounding a running sum keeps the total, and the random offset keeps it fair.
        running = np.cumsum(lacks) - np.repeat(np.cumsum(lacking) - lacking, counts)
        part, of, offset = (np.repeat(a, counts) for a in (given, whole, random.integers(whole)))
        quotas += (running * part + offset) // of - ((running - lacks) * part + offset) // of
        left = left - given
        if not left.any():
            break
    return quotas


def shuffled_within(runs: Integers, random: np.random.Generator) -> Integers:
    """Return the order that sorts `runs`, with ties broken at random."""
    noise = random.integers(1 << 32, size=len(runs))
    return np.argsort(runs << 32 | noise).astype(np.int64, copy=False)


def assign_slots(counts: Integers, batches: int, random: np.random.Generator) -> Integers:
    """Return a slot for each of the owners' `counts` groups, at most one per owner and batch.

    The groups fill the first slot of every batch in a random order, then the second, and so on.
    Only an owner who spans two such rounds could meet itself.
    """
    ends = np.cumsum(counts)
    width = int(ends[-1]) // batches
    edges = np.arange(width) * batches
    spanning = ends.searchsorted(edges, side="right")
    batch_of = random.permuted(np.tile(np.arange(batches), (width, 1)), axis=1)
    assigned_before, to_assign = edges - (ends - counts)[spanning], ends[spanning] - edges
    for slot in np.flatnonzero(assigned_before).tolist():
        free = np.ones(batches, dtype=bool)
        free[batch_of[slot - 1, -assigned_before[slot] :]] = False
        first = np.flatnonzero(free[batch_of[slot]])[: to_assign[slot]]
        batch_of[slot] = np.append(batch_of[slot, first], np.delete(batch_of[slot], first))
    slots: Integers = (batch_of * width + np.arange(width)[:, None]).reshape(-1)
    return slots
