"""Writing a sample's tensors straight to their rows of the batch, where collation finds them."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._types import Array

_SMALL = 32 << 10
"""The size in bytes below which copying a tensor is as quick as finding its slot."""


class _Column:
    """One stacked tensor of the batch: its rows' layout, and its memory in the current batch."""

    def __init__(self, like: Tensor, rows: int) -> None:
        self.shape, self.dtype, self.rows = like.shape, like.dtype, rows
        self.row_bytes = like.nbytes
        self.memory: Array | None = None
        self.lent: dict[int, weakref.ref[Array]] = {}
        """Each row that was handed out, by the array that its tensor keeps alive."""


class BatchSlots:
    """An allocator that guesses from earlier batches which row of which column a tensor will be.

    Only `default_collate` may call `stack`: other code could see that batch and samples overlap.
    """

    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self._allocate = allocate
        self._columns: list[_Column] = []
        self._places: dict[tuple[Hashable, int], tuple[_Column, int]] = {}
        """The column and row of the nth tensor of each kind."""
        self._is_off = False
        self.begin()

    def begin(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._made: dict[int, tuple[Hashable, int]] = {}
        self._stacked: list[tuple[_Column, Tensor | None]] = []
        for column in self._columns:
            column.memory, column.lent = None, {}

    @property
    def has_tensors(self) -> bool:
        return bool(self._made)

    def empty(self, maker: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a contiguous tensor, which lies in the batch if its like ended up there before."""
        if self._is_off or math.prod(shape) * dtype.itemsize < _SMALL:
            return torch.empty(shape, dtype=dtype, device="cpu")
        kind = maker, shape, dtype
        name = kind, self._counts[kind]
        self._counts[kind] += 1
        column, row = self._places.get(name, (None, 0))
        if column is None or row in column.lent:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        else:
            if column.memory is None:
                column.memory = self._allocate(column.rows * column.row_bytes)
            slot = column.memory[row * column.row_bytes : (row + 1) * column.row_bytes]
            column.lent[row] = weakref.ref(slot)
            tensor = torch.frombuffer(slot, dtype=dtype).view(shape)
        self._made[tensor.data_ptr()] = name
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
        if number < len(self._columns):
            old = self._columns[number]
            if (old.shape, old.dtype) == (
                like.shape,
                like.dtype,
            ) and old.rows // 2 < rows <= old.rows:
                return old
            self._places = {k: v for k, v in self._places.items() if v[0] is not old}
        self._columns[number : number + 1] = [_Column(like, rows)]
        return self._columns[number]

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
        batch = torch.frombuffer(used, dtype=column.dtype).view(len(samples), *column.shape)
        for row in strays:
            batch[row] = samples[row]
        return batch

    def finish(self) -> None:
        """After the samples are dropped, copy each column of which the user has kept a row."""
        for column, batch in self._stacked:
            if batch is not None and any(slot() is not None for slot in column.lent.values()):
                batch.data, self._is_off = batch.clone(), True
        self.begin()


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return not is_special and tensor.is_cpu and tensor.layout == torch.strided


def _is_like(sample: Any, first: Tensor) -> bool:
    if type(sample) is not Tensor or not _is_plain(sample) or not sample.is_contiguous():
        return False
    return sample.shape == first.shape and sample.dtype == first.dtype
