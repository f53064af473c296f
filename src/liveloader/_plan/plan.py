"""Cutting an order into tasks."""

from __future__ import annotations

import numpy as np

from .._types import Cursor, Integers, Keys, Settings, Task
from .orders import EMPTY_GROUP, Grouped, Order


class Plan:
    """The tasks of one epoch, under the settings of the moment."""

    def __init__(
        self, order: Order, settings: Settings, *, seed: int, pad_last: bool, substitutes: bool
    ) -> None:
        self.order = order
        self.settings = settings
        self._seed = seed
        self._pad_last = pad_last
        self._spares: Keys | None = None if substitutes else ()

    def cut(self, start: int, cursor: Cursor) -> Task | None:
        """The task that begins at `start` and repeats nothing delivered, or None at the end."""
        if self._spares is None:
            self._spares = self.order.spares()
        if isinstance(self.order, Grouped):
            return self._group(self.order, start, cursor, self._spares)

        size = self.settings.batch_size
        positions: range | Integers
        if cursor.ahead:
            positions, keys = self._close_up(start, size, cursor)
        else:
            keys = self.order.keys(start, start + size)
            positions = range(start, start + len(keys))
        if len(keys) < (size if self.settings.drop_last else 1):
            return None
        pad_to = size if self._pad_last else 0
        stop = int(positions[-1]) + 1
        return Task(start, stop, positions, keys, self._seed, pad_to, self._spares)

    def batches(self, cursor: Cursor) -> int:
        """The batches delivered and those to come."""
        if isinstance(self.order, Grouped):
            return self.order.length()
        delivered = cursor.position + sum(stop - start for start, stop in cursor.ahead)
        whole, rest = divmod(max(0, self.order.length() - delivered), self.settings.batch_size)
        return cursor.batches + whole + (rest > 0 and not self.settings.drop_last)

    def _group(self, order: Grouped, start: int, cursor: Cursor, spares: Keys) -> Task | None:
        first = dict(cursor.ahead).get(start, start)
        stop = order.group_stop(first)
        if stop == first:
            return None
        keys = order.keys(first, stop)
        if keys[0] is EMPTY_GROUP:
            keys = []
        return Task(start, stop, range(first, first + len(keys)), keys, self._seed, 0, spares)

    def _close_up(self, start: int, size: int, cursor: Cursor) -> tuple[Integers, Keys]:
        """The first `size` positions from `start` on that are not holes, and their keys."""
        stop = start + size
        while True:
            keys = self.order.keys(start, stop)
            wanted = np.ones(len(keys), dtype=bool)
            for first, last in cursor.ahead:
                wanted[max(0, first - start) : max(0, last - start)] = False
            places = np.flatnonzero(wanted)[:size]
            if len(places) == size or len(keys) < stop - start:
                break
            stop += size - len(places)
        kept = keys[places] if isinstance(keys, np.ndarray) else [keys[place] for place in places]
        return places + start, kept
