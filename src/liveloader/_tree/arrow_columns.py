"""The columns of a Hugging Face dataset, read where Arrow holds them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._compat.hugging_face import indices_of, why_no_indices
from .._types import Array, Integers, T
from .._util.addresses import read_at
from .identify import Unrecognised
from .slices import ADDRESS, CODE, LENGTH, SequenceColumn, Slices, code_of, empty_table

HUGGING_FACE = "datasets.arrow_dataset.Dataset"
_known: dict[int, dict[Any, Any]] = {}
"""What was worked out for each of the library's tables, which never change, by its id."""


def _once(table: Any, key: Any, make: Callable[[], T]) -> T:
    if (known := _known.get(id(table))) is None:
        known = _known[id(table)] = {}
        weakref.finalize(table, _known.pop, id(table), None).atexit = False
    if key not in known:
        known[key] = make()
    found: T = known[key]
    return found


def table_rows(dataset: Any) -> Integers | None:
    """Return each sample's row in the dataset's table, or None if it is the sample's index."""
    if why := why_no_indices(dataset):
        raise Unrecognised(why)
    if (indices := indices_of(dataset)) is None:
        return None
    rows: Integers = _once(indices, None, lambda: indices.column(0).to_numpy().astype(np.int64))
    return rows


def list_columns(dataset: Any) -> list[str]:
    return [field.name for field in dataset.data.schema if _is_list(field.type)]


def list_lengths(dataset: Any, name: str) -> Integers:
    """Return the length of each sample's list, whatever it holds. A missing list counts as 0."""
    import pyarrow.compute as pc

    lengths = pc.fill_null(pc.list_value_length(dataset.data.column(name)), 0)
    in_table: Integers = lengths.to_numpy().astype(np.int64)
    return in_table if (rows := table_rows(dataset)) is None else in_table[rows]


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    is_plain = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_plain and not isinstance(kind, pa.MapType)


def check_untransformed(dataset: Any) -> None:
    """Raise `Unrecognised` unless the dataset gives its values as lists, arrays or tensors."""
    kind, options = dataset.format["type"], dataset.format["format_kwargs"]
    if kind == "custom":
        raise Unrecognised("it has a transform")
    if kind not in (None, "python", "torch", "numpy") or options:
        raise Unrecognised(f"its format is {kind!r}" + " with options" * bool(options))
    if dataset.format["output_all_columns"] and kind not in (None, "python"):
        raise Unrecognised("its columns have different formats")


class ArrowChunks:
    """Where the numbers of a column lie. A column of single numbers counts as lists of one."""

    def __init__(self, column: Any, name: str) -> None:
        import pyarrow as pa

        self._column = column  # which keeps the memory alive
        kind, shape = column.type, []
        self.is_list, self._offset_type = _is_list(kind), None
        if self.is_list and not pa.types.is_fixed_size_list(kind):
            self._offset_type = np.dtype("i8" if pa.types.is_large_list(kind) else "i4")
        self._length = getattr(kind, "list_size", 1)
        kind = kind.value_type if self.is_list else kind
        while pa.types.is_fixed_size_list(kind):
            shape.append(kind.list_size)
            kind = kind.value_type
        is_number = pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())
        if not is_number or kind == pa.uint64() or 0 in shape:
            raise Unrecognised(f"its column {name!r} holds {column.type}")
        self.stored, self.item_shape = np.dtype(kind.to_pandas_dtype()), tuple(shape)
        self._item_size = self.stored.itemsize * int(np.prod(shape))
        chunks = [chunk for chunk in column.chunks if len(chunk)]
        self._starts = np.cumsum([0, *map(len, chunks)])
        places = [self._places(chunk, name) for chunk in chunks]
        self._offsets, self._values = np.array(places, np.int64).reshape(-1, 2).T.copy()

    def _places(self, chunk: Any, name: str) -> tuple[int, int]:
        """Return the addresses of a chunk's first offset and of the item that offset 0 means."""
        offsets, first, level = 0, 0, chunk
        while not level.null_count:
            first += level.offset
            if not _is_list(level.type):
                values = level.buffers()[1]
                return offsets, (values.address if values else 0) + first * self.stored.itemsize
            if level is chunk and self._offset_type is not None:
                offsets, first = level.buffers()[1].address + first * self._offset_type.itemsize, 0
            else:
                first *= level.type.list_size
            level = level.values
        raise Unrecognised(f"its column {name!r} has missing values")

    def locate(self, rows: Integers) -> Array:
        """Return the table of slices of these rows of the Arrow table."""
        chunks = self._starts.searchsorted(rows, "right") - 1
        table, within = empty_table(len(rows)), rows - self._starts[chunks]
        if (offset_type := self._offset_type) is None:
            starts, table[:, LENGTH] = within * self._length, self._length
        else:
            addresses = self._offsets[chunks] + within * offset_type.itemsize
            spans = read_at(addresses, 2 * offset_type.itemsize).view(offset_type)
            starts = spans[:, 0].astype(np.int64)
            table[:, LENGTH] = spans[:, 1] - starts
        table[:, ADDRESS] = self._values[chunks] + starts * self._item_size
        table[:, CODE] = code_of(self.stored)
        return table


def chunks_of(dataset: Any, name: str) -> ArrowChunks:
    return _once(dataset.data, name, lambda: ArrowChunks(dataset.data.column(name), name))


class ArrowSequences(SequenceColumn):
    """A column of lists of numbers. Its integers come as int64 and its floats as float32."""

    def __init__(self, dataset: Any, name: str) -> None:
        check_untransformed(dataset)
        self._dataset = dataset
        self._rows, self._chunks = table_rows(dataset), chunks_of(dataset, name)
        dtype = torch.float32 if self._chunks.stored.kind == "f" else torch.int64
        super().__init__(name, len(dataset), dtype, self._chunks.item_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowSequences, (self._dataset, self.name)  # addresses hold in one process only

    def _locate(self, rows: Integers) -> Slices:
        chunks = self._chunks
        return Slices(chunks.locate(rows if self._rows is None else self._rows[rows]), chunks)
