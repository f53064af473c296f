"""Rows in memory, seen as NumPy arrays. Nothing here copies them whole."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from ..._kernels.loading import load
from ..._types import Array, Integers
from ..._util.arrays import as_array
from ..._util.keys import GIL_HELD_UP_TO

_BEYOND_THE_CACHE, _MAX_SHORT_ROW = 32 << 20, 1024
_take: Any = None


def load_taking_kernel() -> None:
    """Load the kernel that gathers rows, which unlike NumPy prefetches them."""
    global _take
    rows, nothing = np.empty(0, np.int64), np.empty(0, np.uint8)
    _take = _take or load("rows", lambda it: it.take(_readonly(nothing), 1, rows, nothing)).take


def _readonly(array: Array) -> Array:
    # Numba then needs only one signature for all sources.
    view = array.view()
    view.flags.writeable = False
    return view


def within(rows: Integers, length: int) -> Integers:
    """Return `rows` with negative ones counted from the end, or raise `IndexError`."""
    if not np.count_nonzero(rows.view(np.uint64) >= length):
        return rows
    if rows.min() < -length or rows.max() >= length:
        raise IndexError("a row is out of range")
    return rows % length


class Stored:
    """Values with a row for each sample, in any strides."""

    def __init__(self, values: Tensor | Array, array: Array | None = None) -> None:
        # The loader must own the memory: `borrow` is for the user's.
        if array is None:
            array = as_array(values) if isinstance(values, Tensor) else np.asarray(values)
        self.values, self.array = values, array
        self._flat: tuple[Array, Integers] | None = None
        is_large = _BEYOND_THE_CACHE <= array.nbytes <= _MAX_SHORT_ROW * len(array)
        self.waits_for_memory = is_large and array.flags.c_contiguous and not array.dtype.hasobject
        """Whether random reads of the rows mostly wait for memory, so that prefetching pays."""
        self._bytes = _readonly(array.ravel().view(np.uint8)) if self.waits_for_memory else None

    def __len__(self) -> int:
        return len(self.array)

    def current(self) -> tuple[Stored, object]:
        """Return the rows to read now, and a lock on their memory to hold during the read."""
        return self, None

    def gather(self, rows: Integers, slots: Integers | None, out: Array) -> None:
        """Copy `rows` to `slots` of `out`, or to the whole of it."""
        array = self.array
        if slots is not None:
            out[slots] = array[rows]
        elif self._taken(rows, out):
            return
        elif array.ndim == 1 and len(rows) <= 4 * GIL_HELD_UP_TO:  # labels, mostly
            for start in range(0, len(rows), GIL_HELD_UP_TO):
                part = slice(start, start + GIL_HELD_UP_TO)
                out[part] = array[rows[part]]
        elif array.dtype == out.dtype and array.flags.c_contiguous and array.flags.aligned:
            # `take` copies any other array whole, and its output too unless it may clip.
            array.take(within(rows, len(array)), axis=0, out=out, mode="clip")
        else:
            out[...] = array[rows]

    def _taken(self, rows: Integers, out: Array) -> bool:
        if _take is None or self._bytes is None or out.dtype != self.array.dtype:
            return False
        size = len(self._bytes) // len(self.array)
        return bool(_take(self._bytes, size, rows, np.frombuffer(out, np.uint8)))

    def flat(self) -> tuple[Array, Integers]:
        """Return the memory that the rows span, and their count, first offset and strides in it."""
        array = self.array
        if self._flat is None:
            size = array.itemsize
            strides = [stride // size for stride in array.strides]
            reach = [(n - 1) * stride for n, stride in zip(array.shape, strides, strict=True)]
            ascending = array[tuple(slice(None, None, -1 if r < 0 else 1) for r in reach)]
            span = 1 + sum(map(abs, reach)) if array.size else 0
            memory = as_strided(ascending, (span,), (size,), writeable=False).view(f"u{size}")
            first = -sum(r for r in reach if r < 0)
            self._flat = memory, np.array([len(array), first, *strides], dtype=np.int64)
        return self._flat
