"""What a Parquet footer tells of the chosen columns: their sizes and their types."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from .arrow_cells import chosen_fields, is_list, is_number, is_tensor, leaf_cells, tensor_shape
from .arrow_sizes import leaf_count
from .cells import Name
from .column_types import EXACT_AS_FLOAT, RAGGED, SPAN_BYTES, Type
from .source import MAX_NESTING, SourceFile, too_deep

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_SPELLED_BYTES = 32
"""The assumed size of a date, a number or a key that is stored as text."""


class ParquetColumn(NamedTuple):
    """A column as we deliver it, so a struct's field rather than the struct."""

    name: Name
    kind: Any
    """Its Arrow type."""
    leaves: range
    """The numbers of the Parquet columns that hold it."""


class Footer:
    def __init__(self, file: Any, source: SourceFile) -> None:
        self.metadata, self._schema, schema = file.metadata, file.schema, file.schema_arrow
        fields = chosen_fields(schema, source)
        starts = [0, *itertools.accumulate(map(leaf_count, schema.types))]
        self.names: list[str] = [schema.field(number).name for number in fields]
        self.columns = [
            column
            for number, name in zip(fields, self.names, strict=True)
            for column in _columns((name,), schema.field(number).type, starts[number])
        ]
        self.leaves = [leaf for column in self.columns for leaf in column.leaves]
        self.coded = [starts[n] for n in fields if pa.types.is_dictionary(schema.field(n).type)]
        """The leaves that pyarrow reads as dictionaries."""
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        self.groups = {number: group for number, group in enumerate(groups) if group.num_rows > 0}
        """The row groups that have rows. Some writers leave the whole file's count at 0."""

    def leaf(self, number: int) -> Any:
        return self._schema.column(number)

    def least_size(self, group: Any) -> int:
        """Return the least size that a row group's chosen columns take once they are read."""
        size = 0
        for column in self.columns:
            for leaf in column.leaves:
                chunk = group.column(leaf)
                if (stored := chunk.physical_type) == "BYTE_ARRAY":
                    size += chunk.total_uncompressed_size + SPAN_BYTES * group.num_rows
                    size += max(0, chunk.num_values - group.num_rows)
                else:
                    width = _WIDTHS.get(stored) or self.leaf(leaf).length
                    size += max(chunk.num_values, group.num_rows) * _narrowed(width, column.kind)
        return size

    def type_of(self, column: ParquetColumn) -> tuple[Type, bool] | None:
        """Return a column's type and whether that is a guess, or None if there is no telling."""
        items, levels = _list_levels(column.kind)
        if not (is_number(items) or pa.types.is_null(items)) and (levels or items.num_fields):
            return Type("nested"), False
        leaf = column.leaves[0]
        counts = _counts([group.column(leaf) for group in self.groups.values()], self.leaf(leaf))
        rows = [group.num_rows for group in self.groups.values()]
        if levels:
            return _list_type(column.kind, counts, rows)
        kind = _flat_type(items, counts, sum(rows))
        return kind and (kind, pa.types.is_decimal(items) and items.precision > 15)

    def heap_size(self, group: Any, column: ParquetColumn, kind: Type) -> int:
        """Estimate the bytes that a row group's values of a column take if they vary in size."""
        stored = kind.resolved()
        if not stored.is_ragged():
            return 0
        chunks = [group.column(leaf) for leaf in column.leaves]
        if stored.kind == "number":
            return int(chunks[0].num_values * stored.array_type().itemsize)
        size = sum(map(_text_size, chunks))
        if stored.kind == "nested":  # as JSON, with bytes in Base64
            return size * 4 // 3 + _SPELLED_BYTES * sum(int(chunk.num_values) for chunk in chunks)
        return size


def _columns(name: Name, kind: Any, leaf: int) -> Iterator[ParquetColumn]:
    if len(name) > MAX_NESTING:
        raise too_deep()
    kind = kind if is_tensor(kind) else _plain(kind)
    if not pa.types.is_struct(kind):
        yield ParquetColumn(name, kind, range(leaf, leaf + leaf_count(kind)))
        return
    for field in kind:
        yield from _columns((*name, field.name), field.type, leaf)
        leaf += leaf_count(field.type)


def _plain(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type)
    return _plain(kind.value_type) if pa.types.is_dictionary(kind) else kind


def _list_levels(kind: Any) -> tuple[Any, list[int]]:
    """Return the type of the innermost items, and the declared length of each level of lists."""
    kind, levels = _plain(kind), []
    while is_list(kind):
        levels.append(getattr(kind, "list_size", RAGGED))
        kind = _plain(kind.value_type)
    return kind, levels


def _narrowed(width: int, kind: Any) -> int:
    """Return a stored number's width in memory. Parquet has no integers below 32 bits."""
    items = _list_levels(kind)[0]
    return int(items.bit_width) // 8 if pa.types.is_integer(items) else width


def _text_size(chunk: Any) -> int:
    if chunk.physical_type not in ("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"):
        return int(chunk.num_values) * _SPELLED_BYTES
    # A dictionary holds a repeated value once, and then only two values' lengths are known.
    statistics, usual = chunk.statistics, _SPELLED_BYTES
    if statistics is not None and statistics.has_min_max:
        usual = (len(statistics.min_raw) + len(statistics.max_raw)) // 2
    repeated = chunk.num_values * usual * any("DICTIONARY" in name for name in chunk.encodings)
    return int(max(chunk.total_uncompressed_size, repeated))


class _Counts(NamedTuple):
    values: list[int]
    """The number of values in each row group. A null or an empty list counts as one."""
    nulls: int | None
    """The number of nulls and empty lists, if the footer has it."""
    statistics: list[Any]

    def extremes(self) -> list[Any] | None:
        """Return the least and the greatest value of each row group, if the footer has them."""
        filled = [each for each in self.statistics if each is None or each.num_values]
        if any(each is None or not each.has_min_max for each in filled):
            return None
        return [value for each in filled for value in (each.min, each.max)]


def _counts(chunks: Sequence[Any], leaf: Any) -> _Counts:
    statistics = [chunk.statistics for chunk in chunks]
    nulls = None if leaf.max_definition_level else 0
    if all(each is not None and each.has_null_count for each in statistics):
        nulls = sum(each.null_count for each in statistics)
    return _Counts([chunk.num_values for chunk in chunks], nulls, statistics)


@functools.lru_cache(maxsize=256)
def _type_of_null(kind: Any) -> Type:
    return leaf_cells(pa.nulls(1, kind)).type


def _flat_type(items: Any, counts: _Counts, rows: int) -> Type | None:
    filled = rows - (counts.nulls or 0)
    if pa.types.is_decimal(items):
        if counts.nulls is None or (extremes := counts.extremes()) is None:
            return None
        kind = leaf_cells(pa.array(extremes + [None] * bool(counts.nulls), items)).type
        return kind._replace(votes=filled)
    kind = _type_of_null(items)
    if kind.kind == "text":
        return kind._replace(votes=-filled, outlier="text" * bool(filled))
    if kind.kind != "number":
        return kind
    if "float" in kind.dtype:
        return kind._replace(votes=rows)
    if counts.nulls is None or (huge := _is_huge(items, counts)) is None:
        return None
    return kind._replace(gaps=bool(counts.nulls), huge=huge, votes=filled)


def _is_huge(items: Any, counts: _Counts) -> bool | None:
    if not pa.types.is_integer(items) or items.bit_width < 64:
        return False
    extremes = counts.extremes()
    return None if extremes is None else any(abs(value) > EXACT_AS_FLOAT for value in extremes)


def _list_type(kind: Any, counts: _Counts, rows: Sequence[int]) -> tuple[Type, bool] | None:
    items, levels = _list_levels(kind)
    nulls = sum(counts.values) if pa.types.is_null(items) else counts.nulls
    is_declared = RAGGED not in levels
    if nulls is None or RAGGED in levels[1:] or (nulls and (is_declared or levels[1:])):
        return None
    if nulls == sum(counts.values):
        return (Type("empty", shape=(0,)), True) if nulls == sum(rows) else None
    dtype = _type_of_null(items).dtype
    if is_tensor(kind):
        return Type("number", dtype, tensor_shape(kind)), False
    if (huge := _is_huge(items, counts)) is None:
        return None
    if is_declared:
        return Type("number", dtype, tuple(levels), huge=huge), False
    item_size = math.prod(levels[1:])
    lengths = {divmod(values, n * item_size) for values, n in zip(counts.values, rows, strict=True)}
    (length, rest), *others = lengths
    is_fixed = not (nulls or rest or others)
    shape = length if is_fixed else RAGGED, *levels[1:]
    is_guess = is_fixed or bool(nulls and not pa.types.is_floating(items))
    return Type("number", dtype, shape, huge=huge), is_guess
