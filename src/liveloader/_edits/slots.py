"""Maps from dataset indices to the slots of a column, which work on whole arrays at once."""

from __future__ import annotations

import math

import numpy as np

from .._types import Array, Integers

NO_SLOT = -1
_DENSE_LENGTH = 1 << 22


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
