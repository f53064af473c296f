"""Drawing negatives exactly, with no rejection loop.

The source's rows lie end to end on a line, each as long as its weight, and sorted so that what an
anchor may not have is a few intervals of it. A point is drawn on what is left, and moved past the
intervals before it. Lengths are integers, so no rounding can put it inside one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._types import Integers
from .hashing import GOLDEN, stream, uniform
from .jit import helper, kernel


@helper
def _search(
    ascending: Integers, first: int, stop: int, values: Integers, found: Integers, count: int
) -> None:
    """Find for `count` values `first` plus how many of `ascending[first:stop]` are not above each.

    The searches go in step and have no branches, so that their waits for memory overlap.
    """
    for number in range(count):
        found[number] = first
    size = stop - first
    while size > 0:
        half = max(size >> 1, 1)
        for number in range(count):
            below = ascending[np.uint64(found[number] + half - 1)] <= values[number]
            found[number] += half & -np.int64(below)
        size -= half


@helper
def _banned(lengths: Integers, first: int, stop: int) -> Any:
    return lengths[stop - 1] if stop > first else 0


@kernel
def draw(
    seed: int,
    positions: Integers,
    own: Integers,
    bans: Integers,
    starts: Integers,
    gaps: Integers,
    lengths: Integers,
    line: Integers,
    total: int,
    taken: Integers,
    points: Integers,
    found: Integers,
    free: Integers,
    places: Integers,
) -> None:
    """Fill each anchor's row of `places` with places on the line, or -1 when none is left.

    Args:
        own: For each anchor, the start and stop of one interval that it may not have.
        bans: For each anchor, where its other intervals begin and end in the next three.
        starts: Where the intervals start on the line.
        gaps: Where they start on what is left of the line without them.
        lengths: The running total of each anchor's intervals' lengths.
        line: Where each row starts, and the last stops. Empty if all are of length 1.
        taken: Scratch, with a row more than there are draws. With just one, draws may repeat.
        points: Scratch, as is `found`, with an entry for each draw and at least two.
        free: Receives the length that each anchor draws from.
    """
    distinct, wanted = taken.shape[0] > 1, places.shape[1]
    together = 1 if distinct else max(wanted, 1)
    for anchor in range(positions.size):
        first, stop = bans[anchor, 0], bans[anchor, 1]
        taken[0, 0] = taken[0, 1] = 0
        if own[anchor, 0] < own[anchor, 1]:
            points[0], points[1] = own[anchor, 0] - 1, own[anchor, 1] - 1
            _search(starts, first, stop, points, found, 2)
            for side in range(2):
                taken[0, side] = own[anchor, side] - _banned(lengths, first, found[side])
        left = total - _banned(lengths, first, stop) - (taken[0, 1] - taken[0, 0])
        free[anchor], count, state = left, 1, stream(seed, positions[anchor])

        done = passed = skipped = 0
        while done < wanted and left > 0:
            for number in range(together):
                state += GOLDEN
                points[number], passed = uniform(state) * left, 0
                while passed < count and points[number] >= taken[passed, 0]:
                    points[number] += taken[passed, 1] - taken[passed, 0]
                    passed += 1
            _search(gaps, first, stop, points, found, together)
            for number in range(together):
                skipped = _banned(lengths, first, found[number])
                points[number] += skipped
            _search(line, 0, line.size, points, found, together)
            for number in range(together):
                places[anchor, done] = found[number] - 1 if line.size else points[number]
                done += 1
            if distinct:
                place = places[anchor, done - 1]
                start, end = (line[place], line[place + 1]) if line.size else (place, place + 1)
                for later in range(count, passed, -1):
                    taken[later, 0], taken[later, 1] = taken[later - 1, 0], taken[later - 1, 1]
                taken[passed, 0], taken[passed, 1] = start - skipped, end - skipped
                count, left = count + 1, left - (end - start)
        for number in range(done, wanted):
            places[anchor, number] = -1
