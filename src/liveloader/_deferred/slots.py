"""Writing a sample's tensors straight to their rows of the batch, where collation finds them."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._types import Array, BatchMemory
from .._util.arrays import tensor_on

_SMALL = 32 << 10
"""The size in bytes below which copying a tensor is as quick as finding its slot."""
_IN_NUMPY = {torch.uint8: np.uint8, torch.float16: np.float16, torch.float32: np.float32}


class _Column:
    """One stacked tensor of the batch: its rows' layout, and its memory in the current batch."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, rows: int) -> None:
        self.shape, self.dtype, self.rows = shape, dtype, rows
        self.row_bytes = math.prod(shape) * dtype.itemsize
        self.memory: Array | None = None
        self.lent: dict[int, weakref.ref[Array]] = {}
        """Each row that was handed out, by the array that its tensor keeps alive."""


class BatchSlots:
    """An allocator that guesses from earlier batches which row of which column a tensor will be.

    Only `default_collate` may call `stack`: other code could see that batch and samples overlap.
    """

    def __init__(self, memory: BatchMemory | None = None) -> None:
        self._memory = memory
        self.apart = memory.empty if memory else _private
        """The allocator of the tensors that are no row of a column."""
        self._columns: list[_Column] = []
        self._places: dict[tuple[Hashable, int], tuple[_Column, int]] = {}
        """The column and row of the nth tensor of each kind."""
        self._guess: _Column | None = None
        self._is_off = False
        self.begin(0)

    def begin(self, rows: int) -> None:
        """Begin a batch of so many samples, or of 0 if `default_collate` will not stack them."""
        self._rows = rows
        self._counts: dict[Hashable, int] = {}
        self._made: dict[int, tuple[Hashable, int]] = {}
        self._stacked: list[tuple[_Column, Tensor | None]] = []
        for column in filter(None, (*self._columns, self._guess)):
            column.memory, column.lent = None, {}

    @property
    def has_tensors(self) -> bool:
        return bool(self._made)

    def empty(self, maker: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a contiguous tensor, which lies in the batch if its like ended up there before."""
        if math.prod(shape) * dtype.itemsize < _SMALL:
            return _private(maker, shape, dtype)
        if self._is_off or not (self._rows and self._memory and dtype in _IN_NUMPY):
            return self.apart(maker, shape, dtype)
        kind = maker, shape, dtype
        count = self._counts.get(kind, 0)
        self._counts[kind] = count + 1
        if self._guess is None:  # the first batch is guessed to have one image for each sample
            self._guess = _Column(shape, dtype, self._rows)
            self._places = {(kind, row): (self._guess, row) for row in range(self._rows)}
        column, row = self._places.get((kind, count), (None, 0))
        if column is None or row in column.lent:
            tensor = _private(maker, shape, dtype)
        else:
            if column.memory is None:
                column.memory = self._memory.allocate(column.rows * column.row_bytes)
            slot = np.ndarray(shape, _IN_NUMPY[dtype], column.memory, row * column.row_bytes)
            column.lent[row] = weakref.ref(slot)
            tensor = torch.from_numpy(slot)
        self._made[tensor.data_ptr()] = kind, count
        return tensor

    def stack(self, samples: Sequence[Any]) -> Tensor | None:
        """Return the stacked samples if they lie in their slots, and learn their places anyway."""
        first, number = samples[0], len(self._stacked)
        if type(first) is not Tensor or not _is_plain(first):
            return None
        if first.nbytes < _SMALL or not all(_is_like(sample, first) for sample in samples):
            return None
        column = self._column(number, first, len(samples))
        addresses = [sample.data_ptr() for sample in samples]
        for row, address in enumerate(addresses):
            name = self._made.get(address)
            if name is not None and name[0][1:] == (first.shape, first.dtype):  # type: ignore[index]
                self._places[name] = column, row
        batch = self._in_place(column, samples, addresses)
        self._stacked.append((column, batch))
        return batch

    def _column(self, number: int, like: Tensor, rows: int) -> _Column:
        old = self._columns[number] if number < len(self._columns) else None
        if old is None and self._guess not in self._columns:
            old = self._guess
        is_like = old is not None and (old.shape, old.dtype) == (like.shape, like.dtype)
        if old is None or not (is_like and old.rows // 2 < rows <= old.rows):
            self._places = {k: v for k, v in self._places.items() if v[0] is not old}
            old = _Column(tuple(like.shape), like.dtype, rows)
        self._columns[number : number + 1] = [old]
        return old

    def _in_place(
        self, column: _Column, samples: Sequence[Tensor], addresses: list[int]
    ) -> Tensor | None:
        if column.memory is None:
            return None
        start, step = column.memory.ctypes.data, column.row_bytes
        strays = [row for row, address in enumerate(addresses) if address != start + row * step]
        if any(row in column.lent and column.lent[row]() is not None for row in strays):
            return None
        used = column.memory[: len(samples) * step]
        batch = tensor_on(used, column.dtype, (len(samples), *column.shape))
        for row in strays:
            batch[row] = samples[row]
        return batch

    def finish(self) -> None:
        """After the samples are dropped, copy each column of which the user has kept a row."""
        for column, batch in self._stacked:
            if batch is not None and any(slot() is not None for slot in column.lent.values()):
                batch.data, self._is_off = batch.clone(), True
        if self._guess not in self._columns:
            self._places = {k: v for k, v in self._places.items() if v[0] is not self._guess}
        self.begin(0)


def _private(maker: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return _nothing(dtype).new_empty(shape)  # which has no keywords to parse


@functools.cache
def _nothing(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return not is_special and tensor.is_cpu and tensor.layout == torch.strided


def _is_like(sample: Any, first: Tensor) -> bool:
    if type(sample) is not Tensor or not _is_plain(sample) or not sample.is_contiguous():
        return False
    return sample.shape == first.shape and sample.dtype == first.dtype
