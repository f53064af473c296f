"""Dealing the unread pieces of a line of blocks to the ranks, so that few blocks have two readers.

A state holds what this gives, and so does not rely on how.
"""

from __future__ import annotations

import numpy as np

from .._plan.batchers import Holes
from .._types import Integers
from .block_order import BlockLine
from .block_shares import Pieces

_SMALL = 16
"""A block is small enough to have two readers if it is at most this part of a share."""
_SEARCHED = 32
"""The number of pieces among which a smaller one is sought."""


def deal(line: BlockLine, pieces: Pieces, excluded: Holes, quotas: Integers) -> Integers:
    """Return the runs of shares with `quotas` rows each, not counting the excluded places.

    A rank keeps as much of its open window as its quota allows. All else is dealt in the order of
    the line, so that a small change of the quotas leaves most blocks with their ranks.
    """
    is_kept = (pieces.readers >= 0) & (pieces.readers < len(quotas))
    starts, stops, readers = (values[is_kept] for values in pieces)
    counts = _included(starts, stops, excluded)
    before = np.cumsum(counts) - counts
    allowed = np.clip(quotas[readers] - (before - before[readers.searchsorted(readers)]), 0, counts)
    cuts = np.where(allowed < counts, _place_after(starts, allowed, excluded), stops)
    needs = quotas.copy()
    np.subtract.at(needs, readers, allowed)

    free = _joined(
        np.append(pieces.starts[~is_kept], cuts), np.append(pieces.stops[~is_kept], stops), line
    )
    dealt = _dealt(line, *free, excluded, needs, int(quotas.max()) // _SMALL)
    return _merged(np.concatenate([np.stack([starts, cuts, 2 * readers], 1), dealt]))


def _included(starts: Integers, stops: Integers, excluded: Holes) -> Integers:
    holes = excluded.positions
    counts: Integers = stops - starts - (holes.searchsorted(stops) - holes.searchsorted(starts))
    return counts


def _place_after(starts: Integers, counts: Integers, excluded: Holes) -> Integers:
    """Return the place of the row that follows so many included ones from each start on."""
    places = excluded.positions_of(starts - excluded.positions.searchsorted(starts) + counts)
    return np.where(counts > 0, places, starts)


def _joined(starts: Integers, stops: Integers, line: BlockLine) -> tuple[Integers, Integers]:
    """Return pieces in the order of the line, with adjacent ones of a block as one."""
    (order,) = (starts < stops).nonzero()
    order = order[starts[order].argsort()]
    starts, stops = starts[order], stops[order]
    (seams,) = ((starts[1:] == stops[:-1]) & (np.diff(line.blocks_at(starts)) == 0)).nonzero()
    return np.delete(starts, seams + 1), np.delete(stops, seams)


def _dealt(
    line: BlockLine, starts: Integers, stops: Integers, excluded: Holes, needs: Integers, small: int
) -> Integers:
    """Return runs that give each rank the next pieces, as far as it needs rows."""
    bounds, counts = np.cumsum(needs)[:-1], _included(starts, stops, excluded)
    block_sizes = line.rows_of_blocks(line.blocks_at(starts))[1]
    order = _with_small_at(bounds, counts, block_sizes, small)
    starts, stops, counts = starts[order], stops[order], counts[order]

    edges, distinct = np.append(0, np.cumsum(counts)), np.unique(bounds)
    split = edges.searchsorted(distinct, "right") - 1
    within = distinct - edges[split]
    split, within = split[within > 0], within[within > 0]
    cuts = _place_after(starts[split], within, excluded)
    is_second = np.insert(np.zeros(len(starts), bool), split + 1, True)
    starts, stops = np.insert(starts, split + 1, cuts), np.insert(stops, split, cuts)

    counts = _included(starts, stops, excluded)
    rank = bounds.searchsorted(np.cumsum(counts) - counts, "right")
    # A rank reads the blocks that it shares last. Until then their cuts can move at no cost.
    return np.stack([starts, stops, 2 * rank + 1], 1)[np.lexsort((is_second, rank))]


def _with_small_at(bounds: Integers, counts: Integers, sizes: Integers, small: int) -> Integers:
    """Return an order of the pieces in which the bounds fall into small blocks, if any are near."""
    order, edges = np.arange(len(counts)), np.append(0, np.cumsum(counts))
    if not len(counts) or sizes.max() <= max(small, sizes.min()):
        return order
    count_of, size_of, earlier = counts.tolist(), sizes.tolist(), 0
    for bound in bounds.tolist():
        first = int(edges.searchsorted(bound, "right")) - 1
        if earlier <= (begin := int(edges[first])) < bound and size_of[order[first]] > small:
            near, missing = order[first : first + _SEARCHED], bound - begin
            fitting, others = list[int](), list[int]()
            for piece in near.tolist():
                fits = count_of[piece] <= missing
                (fitting if fits else others).append(piece)
                missing -= count_of[piece] * fits
            others.remove(smallest := min(others, key=size_of.__getitem__))
            near[:] = [*fitting, smallest, *others]
            edges[first + 1 : first + 1 + len(near)] = begin + np.cumsum(counts[near])
        earlier = bound
    return order


def _merged(runs: Integers) -> Integers:
    """Return the runs by group, without empty ones, and with those that continue another as one."""
    runs = runs[runs[:, 0] < runs[:, 1]]
    starts, stops, groups = runs[runs[:, 2].argsort(kind="stable")].T
    (seams,) = ((starts[1:] == stops[:-1]) & (groups[1:] == groups[:-1])).nonzero()
    kept = np.delete(starts, seams + 1), np.delete(stops, seams), np.delete(groups, seams)
    return np.stack(kept, 1)
