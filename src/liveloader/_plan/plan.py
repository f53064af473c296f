"""Cutting an order into tasks."""

from __future__ import annotations

import itertools

import numpy as np

from .._keys import as_indices
from .._messages import name_keys
from .._types import Array, Cursor, Integers, Keys, Settings, Task
from .drawn import EMPTY_GROUP, Grouped
from .orders import Known, Order

_MAX_HOLES = 10_000_000
"""The excluded keys in a row after which a foreign sampler is taken to give no other."""


class Plan:
    """The tasks of one epoch, under the settings and edits of the moment."""

    def __init__(self, order: Order, settings: Settings) -> None:
        self.order, self.settings = order, settings
        self.seed = 0
        self.seeded = self.pad_last = self.substitutes = False
        self._holes: tuple[Integers, Integers] | None = None
        """The excluded indices when they were last looked at, and their sorted positions."""

    def cut(self, start: int, cursor: Cursor) -> Task | None:
        """The task that begins at `start` and repeats nothing delivered, or None at the end."""
        spares = self.order.spares() if self.substitutes else ()
        settings, size = self.settings, self.settings.batch_size
        positions: range | Integers
        if isinstance(self.order, Grouped):
            if (group := self._group(self.order, start, cursor)) is None:
                return None
            positions, keys, stop = group
        else:
            if cursor.ahead or settings.edits.excludes_any():
                positions, keys = self._close_up(start, size, cursor)
            else:
                keys = self.order.keys(start, start + size)
                positions = range(start, start + len(keys))
            if len(keys) < (size if settings.drop_last else 1):
                return None
            stop = int(positions[-1]) + 1
        if len(spares) and settings.edits.excludes_any():
            spares = _picked(spares, np.flatnonzero(self._are_wanted(spares)))
        pad_to = size if self.pad_last else 0
        task = Task(
            start, stop, positions, keys, self.seed, self.seeded, pad_to, spares, settings.told
        )
        return task if settings.edits.is_empty() else self.patched(task)

    def patched(self, task: Task) -> Task:
        """`task` with the edits that its samples have now."""
        patches = self.settings.edits.patches(self.indices_read(task))
        return task._replace(patches=patches) if patches or task.patches else task

    def indices_read(self, task: Task) -> Integers:
        """Those of its keys, and then of its spares."""
        indices = self._indices(task.keys)
        return np.append(indices, self._indices(task.spares)) if len(task.spares) else indices

    def batches(self, cursor: Cursor) -> int:
        """The batches delivered and those to come."""
        if isinstance(self.order, Grouped):
            return self.order.length()
        length = self.order.length()
        spans = [(0, cursor.position), *cursor.ahead]
        left = length - sum(stop - start for start, stop in spans)
        if isinstance(self.order, Known) and self.settings.edits.excludes_any():
            excluded = self.settings.edits.excluded()
            left -= int((excluded < length).sum())
            if cursor.position or cursor.ahead:  # before that, the order may not be drawn yet
                if self._holes is None or self._holes[0] is not excluded:
                    holes = self.order.positions_of(excluded[excluded < length])
                    self._holes = excluded, np.sort(holes)
                left += int(np.diff(self._holes[1].searchsorted(spans)).sum())
        whole, rest = divmod(max(0, left), self.settings.batch_size)
        return cursor.batches + whole + (rest > 0 and not self.settings.drop_last)

    def is_over(self, cursor: Cursor) -> bool:
        """Whether nothing is left. False if only pulling a foreign sampler early could tell."""
        try:
            may_be_over = self.batches(cursor) <= cursor.batches
        except TypeError:
            return False
        return may_be_over and self.cut(cursor.position, cursor) is None

    def _group(
        self, order: Grouped, start: int, cursor: Cursor
    ) -> tuple[range | Integers, Keys, int] | None:
        first, delivered = start, dict(cursor.ahead)
        while True:
            first = delivered.get(first, first)
            stop = order.group_stop(first)
            if stop == first:
                return None
            keys = order.keys(first, stop)
            if keys[0] is EMPTY_GROUP:
                return range(0), [], stop
            if not self.settings.edits.excludes_any():
                return range(first, stop), keys, stop
            if len(places := np.flatnonzero(self._are_wanted(keys))):
                return places + first, _picked(keys, places), stop
            first = stop
            self._check_holes(stop - start)

    def _close_up(self, start: int, size: int, cursor: Cursor) -> tuple[Integers, Keys]:
        """The first `size` positions from `start` on that are not holes, and their keys."""
        positions, pieces, first, missing = [], [], start, size
        for attempt in itertools.count():
            # Ask for just what is missing, as a foreign sampler expects, until holes abound.
            asked = missing << min(max(0, attempt - 3), 12)
            keys = self.order.keys(first, first + asked)
            wanted = self._are_wanted(keys)
            for begin, end in cursor.ahead:
                wanted[max(0, begin - first) : max(0, end - first)] = False
            places = np.flatnonzero(wanted)[:missing]
            positions.append(places + first)
            pieces.append(_picked(keys, places))
            first, missing = first + asked, missing - len(places)
            if not missing or len(keys) < asked:
                break
            self._check_holes(first - start)
        if isinstance(keys, np.ndarray):
            return np.concatenate(positions), np.concatenate(pieces)
        return np.concatenate(positions), [key for piece in pieces for key in piece]

    def _check_holes(self, passed: int) -> None:
        if passed > _MAX_HOLES and not isinstance(self.order, Known):
            raise RuntimeError(
                f"The sampler gave {_MAX_HOLES:,} indices without filling a batch, because they "
                "are excluded. Revert some exclusions."
            )

    def _are_wanted(self, keys: Keys) -> Array:
        if not self.settings.edits.excludes_any():
            return np.ones(len(keys), dtype=bool)
        return ~self.settings.edits.are_excluded(self._indices(keys))

    def _indices(self, keys: Keys) -> Integers:
        if isinstance(keys, np.ndarray):
            return keys
        indices = as_indices(keys)
        if indices is None:
            raise TypeError(
                f"Edits go by integer index, but the sampler gave the keys {name_keys(keys)}. "
                "Revert the edits, or use a sampler of single integers with batch_size=."
            )
        return np.where(indices < 0, indices + self.settings.edits.length, indices)


def _picked(keys: Keys, places: Integers) -> Keys:
    return keys[places] if isinstance(keys, np.ndarray) else [keys[place] for place in places]
