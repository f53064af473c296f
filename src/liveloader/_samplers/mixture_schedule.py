"""The choice of a mixture's source for each row. It is exact, and saved states rely on it.

This is the chairman assignment problem, solved as by Tijdeman (1980): each row of each source has a
window of positions, and the row whose window closes first goes first. Under constant weights, no
source is then ever a whole row from its share of the rows so far. A source's *credit* is that
share less what it has had, and is all that the schedule remembers.
"""

from __future__ import annotations

import math

import numpy as np

from .._types import Array, Integers

ROW = 720_720 * 10**4
"""One row in the unit of shares and credit, which holds the usual fractions without rounding."""


def shares_of(weights: Array) -> Integers:
    """Return each source's part of `ROW`, which is above zero if its weight is."""
    rounded = np.rint(weights / math.fsum(weights) * ROW).astype(np.int64)
    shares: Integers = np.maximum(rounded, weights > 0)
    shares[shares.argmax()] += ROW - shares.sum()
    return shares


def without_paused(credit: Integers, shares: Integers) -> Integers:
    """Return the credit with that of paused sources spread over the others, so it sums to zero."""
    is_active = shares > 0
    each, rest = divmod(int(credit[is_active].sum()), int(is_active.sum()))
    spread: Integers = (credit - each) * is_active
    spread[is_active.argmax()] -= rest
    return spread


def credit_after(credit: Integers, shares: Integers, sources: Integers) -> Integers:
    """Return the credit once these sources have each given a row."""
    return credit + len(sources) * shares - np.bincount(sources, minlength=len(shares)) * ROW


def interleave(shares: Integers, credit: Integers, count: int) -> Integers:
    """Return the sources of the next `count` rows."""
    margin = ROW // max(2, 2 * int(np.count_nonzero(shares)) - 2)
    opening = np.maximum(0, (credit + count * shares - margin) // ROW + 1)
    sources = np.arange(len(shares)).repeat(opening)
    numbers = np.arange(len(sources)) - (opening.cumsum() - opening)[sources]
    needed, rates = numbers * ROW - credit[sources], shares[sources]
    by_deadline = ((needed + ROW - margin) // rates).argsort(kind="stable")
    earliest = np.maximum(0, (needed + margin - 1) // rates)[by_deadline]

    # Giving each row in turn the first free position of its window is earliest-deadline-first.
    taken, positions = bytearray(count + len(sources)), []
    for first in earliest.tolist():
        position = taken.find(0, first)
        taken[position] = 1
        positions.append(position)
    chosen = np.empty(len(taken), np.int64)
    chosen[positions] = sources[by_deadline]
    return chosen[:count]


def in_steps(shares: Integers, credit: Integers, size: int, steps: int) -> Integers:
    """Return the sources of up to `steps` steps of `size` rows, each within one row of its share.

    From three sources on, no sequence has that for every size. So a step of `interleave` that is
    further off is corrected, and is then the last that is returned.
    """
    sources, width = interleave(shares, credit, size * steps), len(shares)
    cells = sources.reshape(steps, size) + np.arange(0, steps * width, width)[:, None]
    counts = np.bincount(cells.reshape(-1), minlength=steps * width).reshape(steps, width)
    is_off = (np.abs(counts * ROW - size * shares) > ROW).any(axis=1)
    if not is_off.any():
        return sources
    start = int(is_off.argmax()) * size
    _correct(sources[start : start + size], shares, credit_after(credit, shares, sources[:start]))
    return sources[: start + size]


def _correct(step: Integers, shares: Integers, credit: Integers) -> None:
    """Hand the last rows of some sources to others, until each is within one row of its share."""
    due = len(step) * shares
    least, most = np.maximum(0, (due - 1) // ROW), (due // ROW + 1) * (shares > 0)
    counts = np.bincount(step, minlength=len(shares))
    while ((counts < least) | (counts > most)).any():
        owed = credit + due - counts * ROW
        givers, takers = np.flatnonzero(counts > most), np.flatnonzero(counts < least)
        givers = givers if len(givers) else np.flatnonzero(counts > least)
        takers = takers if len(takers) else np.flatnonzero(counts < most)
        giver, taker = givers[owed[givers].argmin()], takers[owed[takers].argmax()]
        step[np.flatnonzero(step == giver)[-1]] = taker
        counts[giver] -= 1
        counts[taker] += 1
