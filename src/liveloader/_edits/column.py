"""The edited values of one field, and the maps from dataset indices to their slots."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .._types import Array, Integers

_MAX_SPARE_BYTES = 1 << 30
NO_SLOT = -1
_DENSE_LENGTH = 1 << 22


def boxed(values: Sequence[object] | Array) -> Array:
    """Return an array of objects with an entry for each value, whatever their shapes."""
    return np.fromiter(values, dtype=object, count=len(values))


class EditColumn:
    """The edits of one field, as an array for each leaf with a slot for each edit.

    A slot is written once and a full column moves to new arrays, so a task can refer to slots
    without a copy, on any thread.
    """

    def __init__(self, length: int) -> None:
        self.leaves: list[Array] = []
        self.slots = slots_for(length)
        self._indices = np.empty(0, dtype=np.int64)
        self._used = self._removed = self._next_check = 0

    def put(self, indices: Integers, leaves: Sequence[Array], length: int) -> None:
        stop = self._used + len(indices)
        alike = len(leaves) == len(self.leaves) and all(map(_holds, self.leaves, leaves))
        full = stop > len(self._indices) or (stop > self._next_check and self._is_mostly_dead())
        if full or length > self.slots.limit or not alike:
            self._move(length, len(indices), leaves)
            stop = self._used + len(indices)
        for stored, leaf in zip(self.leaves, leaves, strict=True):
            stored[self._used : stop] = boxed(leaf.copy()) if stored.dtype == object else leaf
        self._indices[self._used : stop] = indices
        self.slots.set(indices, np.arange(self._used, stop))
        self._used = stop

    def remove(self, indices: Integers, length: int) -> bool:
        """Remove the edits of these indices, and return whether there were any."""
        present = indices[self.contains(indices)]
        if len(present):
            self.slots.set(present, np.full(len(present), NO_SLOT))
            self._removed += len(present)
            if 2 * self._removed >= self._used:
                self._move(length, 0, self.leaves)
        return bool(len(present))

    def contains(self, indices: Integers) -> Array:
        return np.not_equal(self.slots.get(indices), NO_SLOT)

    def is_empty(self) -> bool:
        return not self._used

    def items(self) -> tuple[Integers, list[Array]]:
        """Return the edited indices, and a copy of their values."""
        live = self._live()
        return self._indices[live], [leaf[live] for leaf in self.leaves]

    def _live(self) -> Integers:
        return np.flatnonzero(self.slots.get(self._indices[: self._used]) == np.arange(self._used))

    def _is_mostly_dead(self) -> bool:
        self._next_check = 2 * self._used
        return 3 * len(self._live()) < 2 * self._used

    def _move(self, length: int, room: int, arriving: Sequence[Array]) -> None:
        """Move the live slots to new arrays, with room for values such as `arriving`."""
        live = self._live()
        used = len(live)
        # Room costs no memory until it is used, and each move costs a copy of everything.
        row_bytes = 8 + sum(leaf[:1].nbytes for leaf in arriving if leaf.dtype != object)
        boxes = any(leaf.dtype == object for leaf in (*self.leaves, *arriving))
        spare = 0 if boxes else min(length, _MAX_SPARE_BYTES // row_bytes, 4096 * (used + room))
        capacity = max(2 * (used + room), spare)
        leaves = []
        for old, new in zip(self.leaves if used else arriving, arriving, strict=True):
            if _holds(old, new):
                leaves.append(np.empty((capacity, *old.shape[1:]), old.dtype))
                old.take(live, axis=0, out=leaves[-1][:used], mode="clip")
            else:
                leaves.append(np.empty(capacity, object))
                leaves[-1][:used] = boxed(old[live])
        indices, self._indices = self._indices[live], np.empty(capacity, np.int64)
        self._indices[:used] = indices
        self.leaves, self.slots = leaves, slots_for(length)
        if used:
            self.slots.set(indices, np.arange(used))
        self._used, self._removed, self._next_check = used, 0, 2 * (used + room) + 16


def _holds(stored: Array, arriving: Array) -> bool:
    same = (stored.dtype, stored.shape[1:]) == (arriving.dtype, arriving.shape[1:])
    return same or stored.dtype == object


def slots_for(length: int) -> _DenseSlots | _SparseSlots:
    return _DenseSlots(length) if length <= _DENSE_LENGTH else _SparseSlots()


class _DenseSlots:
    def __init__(self, length: int) -> None:
        self.limit = length
        """The first index that cannot be set."""
        self._slots = np.full(length + 1, NO_SLOT, dtype=np.int32)

    def get(self, indices: Integers) -> Array:
        return self._slots.take(indices, mode="clip")

    def set(self, indices: Integers, slots: Integers) -> None:
        self._slots[indices] = slots  # for a repeated index the last slot wins


class _SparseSlots:
    """A map with memory for the edits alone. New ones collect in a short run, merged rarely."""

    limit = math.inf

    def __init__(self) -> None:
        self._settled, self._recent = _SortedRun(), _SortedRun()

    def get(self, indices: Integers) -> Array:
        places, found = self._recent.find(indices)
        older_places, older = self._settled.find(indices)
        older_slots = np.where(older, self._settled.slots[older_places], NO_SLOT)
        return np.where(found, self._recent.slots[places], older_slots)

    def set(self, indices: Integers, slots: Integers) -> None:
        indices, last = np.unique(indices[::-1], return_index=True)
        self._recent.merge(indices, slots[::-1][last].astype(np.int32))
        if len(self._recent.indices) > 1024 + 8 * math.isqrt(len(self._settled.indices)):
            self._settled.merge(self._recent.indices[:-1], self._recent.slots[:-1])
            self._recent = _SortedRun()


class _SortedRun:
    """Sorted indices with their slots, and an end marker so that every search lands on one."""

    def __init__(self) -> None:
        self.indices = np.array([np.iinfo(np.int64).max])
        self.slots = np.array([NO_SLOT], dtype=np.int32)

    def find(self, indices: Integers) -> tuple[Array, Array]:
        places = self.indices.searchsorted(indices)
        return places, self.indices[places] == indices

    def merge(self, indices: Integers, slots: Array) -> None:
        if len(self.indices) == 1:
            merged = np.append(indices, self.indices), np.append(slots, self.slots)
            self.indices, self.slots = merged
            return
        places, found = self.find(indices)
        self.slots[places[found]] = slots[found]
        self.indices = np.insert(self.indices, places[~found], indices[~found])
        self.slots = np.insert(self.slots, places[~found], slots[~found])
