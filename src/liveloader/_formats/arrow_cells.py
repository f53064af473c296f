"""Arrow's record batches as chunks of typed columns, for the readers of Parquet and Arrow files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._types import Array
from .._util.messages import name_key
from .arrow_sizes import decoded_size, leaf_count
from .cells import Cells, Chunk, Name, Packed, no_cells, number_cells, untyped_list_cells
from .column_types import Type, check_columns
from .numerals import Notation, strings_of
from .source import CHUNK_BYTES, MAX_NESTING, Malformed, SourceFile, too_deep

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_BYTES = {"binary", "large_binary", "binary_view", "fixed_size_binary"}


@contextlib.contextmanager
def true_causes() -> Iterator[None]:
    """Raise `Malformed` for those errors of pyarrow that do not mean that a file is damaged."""
    try:
        yield
    except pa.ArrowNotImplementedError as error:
        raise Malformed(
            f"it uses what pyarrow {pa.__version__} does not support ({error}). Upgrade pyarrow, "
            "leave that column out of columns=, or write the file again with pyarrow."
        ) from error


def chosen_fields(schema: Any, source: SourceFile) -> list[int]:
    """Return the fields to read. pandas' unnamed index, which only some files have, is opt-in."""
    names = set(source.select(schema.names))
    if not source.parsing.columns:
        names = {name for name in names if not name.startswith("__index_level_")}
    check_columns(len(names))
    numbers = [number for number, name in enumerate(schema.names) if name in names]
    check_columns(sum(leaf_count(schema.field(number).type) for number in numbers))
    return numbers


def batch_chunks(batches: Iterable[Any], source: SourceFile, least: int) -> Iterator[Chunk]:
    """Yield the batches' rows, joining those of under `least` bytes and cutting large ones."""
    decoded = -len(source.memory)  # since that much may be mapped in place
    for names, columns in _coalesced(batches, least):
        size = sum(map(decoded_size, columns))
        source.check_size(decoded := decoded + size)
        rows = len(columns[0])
        step = -(-rows // max(1, size // CHUNK_BYTES))
        for start in range(0, rows, step):
            chunk: Chunk = {}
            for name, column in zip(names, columns, strict=True):
                chunk.update(_cells((name,), column.slice(start, step)))
            yield chunk


def _coalesced(batches: Iterable[Any], least: int) -> Iterator[tuple[list[str], list[Any]]]:
    """Join small batches, since each chunk adds to the index's memory."""
    waiting, size = [], 0
    for batch in batches:
        if batch.num_rows and batch.num_columns:
            waiting.append(batch)
            size += batch.get_total_buffer_size()
        if size >= least:
            yield from _joined(waiting)
            waiting, size = [], 0
    if waiting:
        yield from _joined(waiting)


def _joined(batches: list[Any]) -> Iterator[tuple[list[str], list[Any]]]:
    parts = [batch.columns for batch in batches]
    if len(parts) > 1:
        # Together, their dictionaries may outgrow their indices' type.
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            parts = [[pa.concat_arrays(arrays) for arrays in zip(*parts, strict=True)]]
    for columns in parts:
        yield batches[0].schema.names, columns


def _cells(name: Name, column: Any) -> Iterator[tuple[Name, Cells]]:
    if len(name) > MAX_NESTING:
        raise too_deep()
    if is_tensor(column.type) and not column.null_count:
        yield name, _tensor_cells(column)
        return
    column = _plain(column)
    if pa.types.is_struct(column.type) and column.type.num_fields:
        for field, part in zip(column.type, column.flatten(), strict=True):
            yield from _cells((*name, field.name), part)
    else:
        yield name, leaf_cells(column)


def is_list(kind: Any) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def is_tensor(kind: Any) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType) and is_number(kind.value_type)


def tensor_shape(kind: Any) -> tuple[int, ...]:
    return tuple(kind.shape[axis] for axis in kind.permutation or range(len(kind.shape)))


def _tensor_cells(column: Any) -> Cells:
    kind, rows = column.type, len(column)
    axes = 0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape)))
    flat, gaps = _numbers(column.storage.flatten())
    values = flat.reshape(rows, *kind.shape).transpose(axes)
    gaps = None if gaps is None else gaps.reshape(rows, *kind.shape).transpose(axes)
    tensors = Type("number", values.dtype.name, values.shape[1:], gaps=gaps is not None)
    return Cells(tensors, rows, values.tolist, values, gaps)


def _plain(column: Any) -> Any:
    if isinstance(column, pa.ExtensionArray):
        return _plain(column.storage)
    if not pa.types.is_dictionary(column.type):
        return column
    values = column.dictionary
    if pa.types.is_string_view(values.type):  # which `take` does not support
        values = values.cast(pa.large_string())
    return _plain(values.take(column.indices))


def leaf_cells(column: Any) -> Cells:
    """Return the cells of an array that is no struct, dictionary or extension type."""
    kind, rows, listed = column.type, len(column), column.to_pylist
    if pa.types.is_null(kind):
        return no_cells(rows)
    if pa.types.is_duration(kind):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        return leaf_cells(pc.divide(ticks, _PER_SECOND[kind.unit]))
    if pa.types.is_decimal(kind):  # often ids, which a float would round
        return Notation().cells(pc.fill_null(column.cast(pa.large_string()), ""), None)
    if str(kind).partition("[")[0] in _BYTES:
        return Cells(Type("bytes"), rows, listed, strings=_strings(column, pa.large_binary()))
    if "string" in str(kind).partition("<")[0]:
        return _text_cells(column.cast(pa.large_string()))
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return _text_cells(_spelled_times(column))
    items, levels = column, []
    while is_list(items.type):
        levels.append(pc.fill_null(pc.list_value_length(items), 0).to_numpy())
        items = _plain(items.flatten())
    if len(levels) > MAX_NESTING:
        raise too_deep()
    if not (is_number(items.type) or pa.types.is_null(items.type)):
        return Cells(Type("nested"), rows, listed)
    if not len(items) or pa.types.is_null(items.type):
        return untyped_list_cells(levels, listed)
    return number_cells(*_numbers(items), levels, listed)


def _text_cells(column: Any) -> Cells:
    rows = len(column)
    outlier = name_key(column.drop_null()[0].as_py()) if column.null_count < rows else ""
    text = Type("text", votes=column.null_count - rows, outlier=outlier)
    return Cells(text, rows, column.to_pylist, strings=_strings(column, pa.large_string()))


def _spelled_times(column: Any) -> Any:
    kind, zone = column.type, getattr(column.type, "tz", None)
    if zone == "UTC":  # as nearly all are, and this way they need no time zone database
        spelled = _spelled_times(column.cast(pa.timestamp(kind.unit)))
        letter, nothing = pa.scalar("Z", spelled.type), pa.scalar("", spelled.type)
        return pc.binary_join_element_wise(spelled, letter, nothing)
    try:
        spelled = column.cast(pa.large_string())
    except pa.ArrowInvalid as error:
        if zone is None or "timezone" not in str(error):
            raise
        raise Malformed(
            f"it has times in the zone {zone!r}, which pyarrow does not find in the system's time "
            "zone database. Install that (the system's package tzdata; on Windows, see pyarrow's "
            "installation guide), or leave them out of columns=."
        ) from error
    if not hasattr(kind, "unit"):
        return spelled
    # One spelling, whatever the file's unit.
    return pc.replace_substring_regex(spelled, r"(\.\d*[1-9])0*(\D|$)|\.0+(\D|$)", r"\1\2\3")


def _numbers(items: Any) -> tuple[Array, Array | None]:
    if not items.null_count or pa.types.is_floating(items.type):  # whose nulls come out as NaN
        return items.to_numpy(zero_copy_only=False), None
    filled = pc.fill_null(items, pa.scalar(0).cast(items.type))
    return np.asarray(filled), np.asarray(items.is_null())


def _strings(column: Any, kind: Any) -> Packed:
    column = column.cast(kind)
    return strings_of(pc.fill_null(column, pa.scalar("", kind)) if column.null_count else column)
