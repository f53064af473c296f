"""Readers of Parquet and Arrow IPC files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .._types import Array
from .._util.messages import name_key
from .cells import Cells, Chunk, Name, Packed, no_cells, number_cells, untyped_list_cells
from .column_types import Type
from .numerals import Notation, strings_of
from .source import CHUNK_BYTES, MAX_NESTING, SourceFile, too_deep

_SMALL_BATCH = 1 << 20
_PROBED_ROWS = 16
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_BYTES = {"binary", "large_binary", "binary_view", "fixed_size_binary"}


def read_parquet(source: SourceFile) -> Iterator[Chunk]:
    with pq.ParquetFile(source.path, buffer_size=_SMALL_BATCH, pre_buffer=False) as file:
        names, groups = _chosen(file.schema_arrow, source), file.metadata.num_row_groups
        declared = sum(file.metadata.row_group(group).total_byte_size for group in range(groups))
        if source.parsing.columns is None:
            source.check_size(declared)
        # The declared sizes count a repeated value once, so the first rows are measured too.
        probe = next(file.iter_batches(_PROBED_ROWS, columns=names, use_threads=False), None)
        if probe is None:
            return
        least = (t.bit_width // 8 if pa.types.is_primitive(t) else 1 for t in probe.schema.types)
        source.check_size(file.metadata.num_rows * sum(least))
        row_size = max(1, probe.nbytes // len(probe), declared // file.metadata.num_rows)
        rows = max(1, CHUNK_BYTES // row_size)
        yield from _chunks(file.iter_batches(rows, columns=names, use_threads=False), names)


def _chosen(schema: Any, source: SourceFile) -> list[str]:
    """Return the columns to read. pandas' unnamed index, which only some files have, is opt-in."""
    names = source.select(schema.names)
    return [n for n in names if source.parsing.columns or not n.startswith("__index_level_")]


def read_arrow(source: SourceFile) -> Iterator[Chunk]:
    memory = pa.BufferReader(pa.py_buffer(source.memory))
    if source.memory[:6].tobytes() == b"ARROW1":
        file = pa.ipc.open_file(memory)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = file = pa.ipc.open_stream(memory)
    names = _chosen(file.schema, source)
    return _chunks((batch.select(names) for batch in batches), names)


def _chunks(batches: Iterable[Any], names: list[str]) -> Iterator[Chunk]:
    for table in _coalesced(batches):
        chunk: Chunk = {}
        for name in names:
            parts = table[name].chunks
            chunk.update(_cells((name,), parts[0] if len(parts) == 1 else pa.concat_arrays(parts)))
        yield chunk


def _coalesced(batches: Iterable[Any]) -> Iterator[Any]:
    """Join small record batches into tables, since each chunk adds to the index's memory."""
    waiting, size = [], 0
    for batch in filter(len, batches):
        waiting.append(batch)
        size += batch.nbytes
        if size >= _SMALL_BATCH:
            yield pa.Table.from_batches(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.Table.from_batches(waiting)


def _cells(name: Name, column: Any) -> Iterator[tuple[Name, Cells]]:
    if len(name) > MAX_NESTING:
        raise too_deep()
    if isinstance(column.type, pa.FixedShapeTensorType) and not column.null_count:
        values = column.to_numpy_ndarray()
        tensors = Type("number", values.dtype.name, values.shape[1:])
        yield name, Cells(tensors, len(values), values.tolist, values)
        return
    column = _plain(column)
    if pa.types.is_struct(column.type) and column.type.num_fields:
        for field, part in zip(column.type, column.flatten(), strict=True):
            yield from _cells((*name, field.name), part)
    else:
        yield name, _leaf_cells(column)


def _plain(column: Any) -> Any:
    if isinstance(column, pa.ExtensionArray):
        return _plain(column.storage)
    if not pa.types.is_dictionary(column.type):
        return column
    values = column.dictionary
    values = values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values
    return _plain(values.take(column.indices))


def _leaf_cells(column: Any) -> Cells:
    kind, rows, listed = column.type, len(column), column.to_pylist
    if pa.types.is_null(kind):
        return no_cells(rows)
    if pa.types.is_duration(kind):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        return _leaf_cells(pc.divide(ticks, _PER_SECOND[kind.unit]))
    if pa.types.is_decimal(kind):  # often ids, which a float would round
        return Notation().cells(pc.fill_null(column.cast(pa.large_string()), ""), None)
    if str(kind).partition("[")[0] in _BYTES:
        return Cells(Type("bytes"), rows, listed, strings=_strings(column, pa.large_binary()))
    if pa.types.is_temporal(kind) or "string" in str(kind).partition("<")[0]:
        column = column.cast(pa.large_string())
        if hasattr(kind, "unit"):  # one spelling, whatever the file's unit
            column = pc.replace_substring_regex(
                column, r"(\.\d*[1-9])0*(\D|$)|\.0+(\D|$)", r"\1\2\3"
            )
        outlier = name_key(column.drop_null()[0].as_py()) if column.null_count < rows else ""
        text = Type("text", votes=column.null_count - rows, outlier=outlier)
        return Cells(text, rows, column.to_pylist, strings=_strings(column, pa.large_string()))
    items, levels = column, []
    while isinstance(items.type, _LISTS) and not pa.types.is_map(items.type):
        levels.append(pc.fill_null(pc.list_value_length(items), 0).to_numpy())
        items = _plain(items.flatten())
    if len(levels) > MAX_NESTING:
        raise too_deep()
    is_number = any(test(items.type) for test in (pa.types.is_integer, pa.types.is_floating))
    if not (is_number or pa.types.is_boolean(items.type) or pa.types.is_null(items.type)):
        return Cells(Type("nested"), rows, listed)
    if not len(items) or pa.types.is_null(items.type):
        return untyped_list_cells(levels, listed)
    return number_cells(*_numbers(items), levels, listed)


def _numbers(items: Any) -> tuple[Array, Array | None]:
    if not items.null_count or pa.types.is_floating(items.type):  # whose nulls come out as NaN
        return items.to_numpy(zero_copy_only=False), None
    filled = pc.fill_null(items, pa.scalar(0).cast(items.type))
    return np.asarray(filled), np.asarray(items.is_null())


def _strings(column: Any, kind: Any) -> Packed:
    column = column.cast(kind)
    return strings_of(pc.fill_null(column, pa.scalar("", kind)) if column.null_count else column)
