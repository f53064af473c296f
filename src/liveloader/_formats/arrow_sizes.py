"""The size that an Arrow array decodes to, found without decoding it.

Dictionaries, runs, views and nulls let a few bytes stand for very many.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from .._types import Array
from .column_types import SPAN_BYTES

_ALL = slice(None)
_UNTYPED_BYTES = 8


def parts_of(kind: Any) -> list[Any]:
    """Return the types that a type is made of, which are none for numbers and strings."""
    if isinstance(kind, pa.BaseExtensionType):
        return [kind.storage_type]
    if pa.types.is_dictionary(kind):
        return [kind.value_type]
    return [kind.field(number).type for number in range(kind.num_fields)]


def leaf_count(kind: Any) -> int:
    return sum(map(leaf_count, parts_of(kind))) or 1


def decoded_size(column: Any) -> int:
    return int(_total(_sizes(column), len(column)))


def _total(sizes: float | Array, count: int) -> float:
    return float(sizes.sum(dtype=float)) if isinstance(sizes, np.ndarray) else sizes * count


def _sizes(column: Any, rows: slice | Array = _ALL) -> float | Array:
    """Return the bytes of each of these rows, or one number for all if they are alike."""
    kind = column.type
    if not len(column):
        return 0
    if isinstance(column, pa.ExtensionArray):
        return _sizes(column.storage, rows)
    if pa.types.is_dictionary(kind):
        indices = column.indices.fill_null(0) if column.null_count else column.indices
        return _sizes(column.dictionary, indices.to_numpy()[rows])
    if pa.types.is_struct(kind) and kind.num_fields:
        return sum(_sizes(column.field(number), rows) for number in range(kind.num_fields))
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return _lengths(column, np.int32, rows)
    if pa.types.is_large_string(kind) or pa.types.is_large_binary(kind):
        return _lengths(column, np.int64, rows)
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        views = np.frombuffer(column.buffers()[1], np.int32, 4 * len(column), 16 * column.offset)
        return np.asarray(views[::4][rows].clip(0) + float(SPAN_BYTES))
    if pa.types.is_run_end_encoded(kind):
        runs = np.diff(column.run_ends.to_numpy(), prepend=0)
        return float((runs * _sizes(column.values, slice(len(runs)))).sum() / runs.sum())
    if pa.types.is_union(kind):
        return _union_sizes(column)[rows]
    if pa.types.is_null(kind) or pa.types.is_struct(kind):
        return _UNTYPED_BYTES
    if not kind.num_fields:
        return max(1, int(kind.bit_width) // 8)
    return _list_sizes(column, rows)


def _lengths(strings: Any, dtype: type[np.signedinteger[Any]], rows: slice | Array) -> Array:
    ends = np.frombuffer(strings.buffers()[1], dtype, strings.offset + len(strings) + 1)
    ends = ends[strings.offset :]
    return np.asarray(ends[1:][rows] - ends[:-1][rows] + float(SPAN_BYTES))


def _list_sizes(lists: Any, rows: slice | Array) -> float | Array:
    items = _sizes(lists.values)
    if pa.types.is_fixed_size_list(lists.type):
        if not isinstance(items, np.ndarray):
            return max(1, items * int(lists.type.list_size))
        starts = (lists.offset + np.arange(len(lists))) * lists.type.list_size
        stops = starts + lists.type.list_size
    elif isinstance(lists, pa.ListViewArray | pa.LargeListViewArray):
        starts = lists.offsets.to_numpy(zero_copy_only=False).astype(np.int64)
        stops = starts + lists.sizes.to_numpy(zero_copy_only=False)
    else:
        ends = lists.offsets.to_numpy(zero_copy_only=False)
        starts, stops = ends[:-1], ends[1:]
    if isinstance(items, np.ndarray):
        before = np.concatenate([[0.0], np.cumsum(items, dtype=float)])
        return np.asarray(before[stops[rows]] - before[starts[rows]] + 1)
    return np.asarray((stops[rows] - starts[rows]) * float(items) + 1)


def _union_sizes(column: Any) -> Array:
    sizes, codes = np.zeros(len(column)), column.type_codes.to_numpy()
    for number, code in enumerate(column.type.type_codes):
        rows = np.flatnonzero(codes == code)
        places = column.offsets.to_numpy()[rows] if column.type.mode == "dense" else rows
        sizes[rows] = _sizes(column.field(number), places)
    return sizes
