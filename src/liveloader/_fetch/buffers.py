"""Memory for fused batches. Reusing it spares a page fault for every 4 kB of every batch."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from .._types import Array

_SMALL = 64 << 10
_CACHE_LINE = 64
_MAX_SIZES = 8
_MAX_FREE = 16


class BufferPool:
    """A pool that lends out arrays, and takes the memory back when no view of it is left.

    It needs no lock, which matters because memory comes back wherever garbage is collected.
    """

    def __init__(self) -> None:
        self._free: dict[int, deque[memoryview]] = {}
        self._loans: dict[int, tuple[Any, memoryview]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL or dtype.hasobject:
            return np.empty(shape, dtype)
        try:
            memory = self._free[size].pop()
        except (KeyError, IndexError):
            memory = self._allocate(size)
        # Every view, a tensor's storage included, refers to this root. A tensor may die sooner.
        root = np.frombuffer(memory, dtype)
        loan = weakref.ref(root, self._take_back)
        self._loans[id(loan)] = loan, memory
        return root.reshape(shape)

    def clear(self) -> None:
        """Release all memory. An array on loan is freed with its last view."""
        self._free.clear()
        self._loans.clear()

    def _allocate(self, size: int) -> memoryview:
        self._free.setdefault(size, deque(maxlen=_MAX_FREE))
        for stale in list(self._free)[:-_MAX_SIZES]:
            self._free.pop(stale, None)
        block = np.empty(size + _CACHE_LINE, np.uint8)
        start = -block.ctypes.data % _CACHE_LINE
        return block.data[start : start + size]

    def _take_back(self, loan: Any) -> None:
        _, memory = self._loans.pop(id(loan), (None, None))
        if memory is not None and (free := self._free.get(len(memory))) is not None:
            free.append(memory)


class PrivateMemory:
    """The memory of batches that are made in the training process, which delivers any tensor."""

    def __init__(self, buffers: BufferPool) -> None:
        self._buffers = buffers

    def allocate(self, size: int) -> Array:
        return self._buffers.empty((size,), np.dtype(np.uint8))

    def empty(self, site: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def collating(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return collate_fn
