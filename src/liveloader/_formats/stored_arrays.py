"""Outlines and blocks of arrays that lie in a file uncompressed, row after row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from .._types import Array
from . import outlines
from .arrays import Rows, by_field, chunks_of, with_rows
from .cells import Chunk, Name
from .outlines import Block, Outline, merged
from .source import Malformed, SourceFile

HEAD_BYTES = 512
"""How much of a file is read first, in the hope that it holds the whole header."""


class StoredArray(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    dtype_name: str | None = None
    """The name of the real dtype if NumPy lacks it, such as bfloat16."""

    def row_size(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_within(self, file_size: int) -> None:
        if self.offset + self.size() > file_size:
            raise Malformed(
                f"it is truncated: an array of shape {self.shape} takes {self.size():,} bytes, and "
                f"{max(0, file_size - self.offset):,} are there."
            )

    def view(self, memory: Array) -> Array:
        self.check_within(len(memory))
        return np.ndarray(self.shape, self.dtype, memory.data, self.offset)


def stored_chunks(arrays: Mapping[Name, StoredArray], source: SourceFile) -> Iterator[Chunk]:
    """Yield the rows of arrays in `source`, as views of its memory."""
    return _chunks(
        {name: Rows.of(a.view(source.memory), a.dtype_name) for name, a in arrays.items()}, source
    )


def _chunks(arrays: Mapping[Name, Rows], source: SourceFile) -> Iterator[Chunk]:
    return chunks_of(by_field(arrays[()], source) if () in arrays else arrays, source)


def outline_arrays(
    arrays: Mapping[Name, StoredArray], size: int, source: SourceFile
) -> Outline | None:
    arrays = {n: arrays[n] for n in with_rows({n: a.shape for n, a in arrays.items()}, source)}
    for array in arrays.values():
        array.check_within(size)
    if not (rows := next(iter(arrays.values())).shape[0]):
        return Outline({}, [])
    places, row_size = {}, 0
    for name in sorted(arrays, key=lambda name: arrays[name].offset):
        places[name], row_size = row_size, row_size + arrays[name].row_size()
    if not row_size:
        return None
    (example,) = _chunks({name: _row_of_zeros(array) for name, array in arrays.items()}, source)
    types = {
        name: cells.type._replace(votes=cells.type.votes * rows, outlier="text")
        if cells.type.outlier
        else cells.type
        for name, cells in example.items()
    }
    heap_size = row_size * any(kind.is_ragged() for kind in types.values())
    where = [
        [name, places[name], array.shape[1:], npy.dtype_to_descr(array.dtype), array.dtype_name]
        for name, array in arrays.items()
    ]
    blocks, step = [], max(1, outlines.BLOCK_BYTES // row_size)
    for start in range(0, rows, step):
        stop = min(rows, start + step)
        ranges = merged(
            (array.offset + start * array.row_size(), array.offset + stop * array.row_size())
            for array in arrays.values()
        )
        blocks.append(Block(stop - start, ranges, (stop - start) * heap_size, where))
    return Outline(types, blocks)


def _row_of_zeros(array: StoredArray) -> Rows:
    row = np.broadcast_to(np.zeros((), array.dtype), (1, *array.shape[1:]))
    return Rows.of(row, array.dtype_name)


def read_block(block: Block, source: SourceFile) -> Iterator[Chunk]:
    arrays = {
        tuple(name): StoredArray(
            place * block.rows, (block.rows, *shape), npy.descr_to_dtype(description), dtype_name
        )
        for name, place, shape, description, dtype_name in block.where
    }
    return stored_chunks(arrays, source)
