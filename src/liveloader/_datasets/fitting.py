"""Two heuristics that fit whole documents into packs.

Both take the distinct `sizes` in ascending order, and the `counts` of documents that have them.
They handle packs with the same contents as one run, so their work grows with the number of
distinct sizes and not with that of documents.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from .._types import Array, Integers

Noise: TypeAlias = Callable[[int], Array]
"""A function that gives so many shares below 1, by which to stray from the heuristic's choices."""


class Fit(NamedTuple):
    """Where documents of each size go."""

    packs: int
    steps: Integers
    """Rows of a size, a first pack, a number of packs, and the documents that each takes."""

    def slots_by_size(self, numbers: Array) -> Array:
        """Return the pack of each document, shortest first, with packs renumbered by `numbers`."""
        _, firsts, runs, each = self.steps[self.steps[:, 0].argsort(kind="stable")].T
        places = (firsts - (runs.cumsum() - runs)).repeat(runs)
        places += np.arange(len(places))
        packs: Array = numbers[places]
        del places
        return packs.repeat(each.repeat(runs))


def best_fit(sizes: Array, counts: Integers, length: int, noise: Noise) -> Fit:
    """Take the documents longest first, and put each where it leaves least room."""
    turns = np.argsort(-sizes * (1 + noise(len(sizes))), kind="stable")
    rooms: list[int] = []
    runs_with: dict[int, list[tuple[int, int]]] = {}
    steps, opened = [], 0

    def keep(room: int, first: int, run: int) -> None:
        if room and run:
            if room not in runs_with:
                bisect.insort(rooms, room)
            runs_with.setdefault(room, []).append((first, run))

    for size, left in zip(sizes[turns].tolist(), counts[turns].tolist(), strict=True):
        while left:
            place = bisect.bisect_left(rooms, size)
            room = rooms[place] if place < len(rooms) else length
            each = min(room // size, left)
            if room == length:
                first, run = opened, left // each
                opened += run
            else:
                first, run = runs_with[room].pop()
                if not runs_with[room]:
                    del runs_with[room], rooms[place]
            used = min(run, left // each)
            steps.append((size, first, used, each))
            left -= used * each
            keep(room - each * size, first, used)
            keep(room, first + used, run - used)
    return Fit(opened, np.array(steps, np.int64).reshape(-1, 4))


def exact_fit(sizes: Array, counts: Integers, length: int, noise: Noise) -> Fit:
    """Fill one pack at a time, longest first, until one or two documents complete it exactly.

    It beats best fit where there are no short documents for the gaps that that leaves.
    """
    left, available = np.zeros(length + 1, np.int64), sizes.tolist()
    left[sizes] = counts
    steps, opened = [], 0

    def take(size: int, count: int) -> None:
        left[size] -= count
        if count and not left[size]:
            del available[bisect.bisect_left(available, size)]

    def choose(room: int) -> list[int]:
        if room == length:
            return [available[-1]]
        if left[room]:
            return [room]
        first, stop = max(available[0], room - available[-1]), (room + 1) // 2
        if first < stop:
            pairs = np.minimum(left[first:stop], left[room - first : room - stop : -1])
            if pairs[best := int(pairs.argmax())]:
                return [first + best, room - first - best]
        fitting = bisect.bisect_right(available, room - 2 * available[0])  # with room for a pair
        fitting = fitting or bisect.bisect_right(available, room)
        return [available[fitting - 1 - int(fitting * noise(1)[0])]]

    while available:
        room, contents = length, collections.Counter[int]()
        while available and available[0] <= room:
            for size in choose(room):
                take(size, 1)
                room, contents[size] = room - size, contents[size] + 1
        more = min(int(left[size]) // each for size, each in contents.items())
        for size, each in contents.items():
            take(size, more * each)
            steps.append((size, opened, 1 + more, each))
        opened += 1 + more
    return Fit(opened, np.array(steps, np.int64).reshape(-1, 4))
