"""Reading one row, through views of the mapped files. A gather would cost twenty times as much."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import from_numpy

from .._types import Array, Integers
from .change_check import FileChangeCheck
from .fields import Field, Layout
from .grouping import is_grouped
from .maps import Maps
from .runs import Runs

_Read: TypeAlias = Callable[[int], Any]
"""A function from a row of one piece to its value."""
_MAX_VIEWS = 1 << 16


def has_room_for_views(files: int, pieces: int, fields: int) -> bool:
    """Return whether a `RowReader` can be used. It needs each file in a mapping of its own."""
    return not is_grouped(files) and pieces * fields <= _MAX_VIEWS


class RowReader:
    def __init__(
        self,
        fields: Sequence[Field],
        layout: Layout,
        runs: Runs,
        maps: Maps,
        heaps: Mapping[int, Integers],
        files: Integers,
        watch: FileChangeCheck,
    ) -> None:
        """`files` has each piece's file, and `heaps` its slot for each field of variable size."""
        self._fields, self._layout, self._runs, self._maps = fields, layout, runs, maps
        self._heaps, self._files, self._check = heaps, files.tolist(), watch.check_file
        self._ends: list[int] = runs.ends.tolist()
        self._starts, self._mapped = [0, *self._ends], maps.mapped
        self._readers: dict[int, _Read] = {}

    def read(self, row: int) -> Any:
        """Return the sample at `row`, which must be in range."""
        piece = bisect_right(self._ends, row)
        self._check(self._files[piece])
        return (self._readers.get(piece) or self._open(piece))(row - self._starts[piece])

    def _open(self, piece: int) -> _Read:
        reads = [self._field_reader(number, piece) for number in range(len(self._fields))]
        # A view keeps its file mapped, so the views go when the mappings do.
        if self._mapped is not self._maps.mapped:
            self._readers, self._mapped = {}, self._maps.mapped
        reader = self._readers[piece] = self._layout.reader(reads)
        return reader

    def _memory(self, slot: int) -> Array:
        return self._maps.holding(np.array([slot]))[0].memories[slot]

    def _view(self, number: int, piece: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        start, stop = self._starts[piece], self._ends[piece]
        if 0 in shape:
            return np.empty((stop - start, *shape), dtype)
        slot, offset, stride = self._runs.place_of(number, piece, start)
        strides = (stride, *np.empty(shape, dtype).strides)
        return np.ndarray((stop - start, *shape), dtype, self._memory(slot).data, offset, strides)

    def _field_reader(self, number: int, piece: int) -> _Read:
        field = self._fields[number]
        if number in self._heaps:
            spans = self._view(number, piece, np.dtype(np.int64), (2,))
            heap = self._memory(int(self._heaps[number][piece])).data
            return functools.partial(_ragged, spans.item, heap, field.decoder())
        view, dtype = self._view(number, piece, field.stored.array_type(), field.shape), field.dtype
        if field.holder != "tensor":
            return view.item if field.holder == "python" else view.__getitem__
        array_type = field.array_type
        if not field.shape or field.stored.dtype == "bfloat16":
            return lambda row: from_numpy(view[row, ...].copy()).view(dtype)  # type: ignore[arg-type]
        if array_type != view.dtype:
            return lambda row: from_numpy(view[row].astype(array_type))
        return lambda row: from_numpy(view[row].copy())


def _ragged(
    span: Callable[[int, int], int], heap: memoryview, decode: Callable[[memoryview], Any], row: int
) -> Any:
    start = span(row, 0)
    return None if start < 0 else decode(heap[start : span(row, 1)])
