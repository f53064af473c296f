"""Sources that give where each sequence lies, for a fetcher that then pads them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._transforms.dense.stored import within
from ..._transforms.value_specs import ValueKind, ValueSpec
from ..._tree.arrow_columns import ArrowSequences, check_untransformed, chunks_of, table_rows
from ..._tree.identify import Unrecognised
from ..._tree.slices import SequenceColumn, copy_slices
from ..._types import Integers
from .base import Draws, Outs, Source
from .files import file_columns, file_table

_INT64, _OBJECT = np.dtype(np.int64), np.dtype(object)


def _slices_spec(column: SequenceColumn) -> ValueSpec:
    return ValueSpec(ValueKind.SLICES, (3,), _INT64, column.dtype, column.item_shape)


class LocatingSource(Source):
    """A leaf without transforms, whose values are only ever collated by the fetcher."""

    length: int

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        if draws.inputs is not None:
            raise Unrecognised("it has no transform")
        own = outs
        if slots is not None:
            own = [None if out is None else np.empty_like(out[: len(rows)]) for out in outs]
        self._gather(within(rows, self.length), own, draws)
        for out, part in zip(outs, own, strict=True) if slots is not None else ():
            if out is not None:
                out[slots] = part

    def _gather(self, rows: Integers, outs: Outs, draws: Draws) -> None:
        raise NotImplementedError

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        raise Unrecognised("its sequences are not read until they are padded")


class LocatedFiles(LocatingSource):
    def __init__(self, dataset: Any) -> None:
        self._table = table = file_table(dataset)
        if dataset._images or any(field.optional for field in table.fields):
            raise Unrecognised("it has images, or fields that some samples lack")
        self.length, self.layout = len(table), table.layout.tree
        self._located = [number for number, field in enumerate(table.fields) if field.is_sequence()]
        self.specs = [column.spec for column in file_columns(dataset)]
        for number, column in zip(self._located, dataset._sequence_columns().values(), strict=True):
            self.specs[number] = _slices_spec(column)

    def _gather(self, rows: Integers, outs: Outs, draws: Draws) -> None:
        assert draws.held is not None
        draws.held.extend(self._table.gather(rows, outs, self._located))


class LocatedArrow(LocatingSource):
    """A Hugging Face dataset. The source itself keeps its memory alive."""

    def __init__(self, dataset: Any) -> None:
        check_untransformed(dataset)
        given, names = dataset.format, dataset.column_names
        others = [name for name in names if name not in given["columns"]]
        names = [name for name in names if name in given["columns"]]
        self.layout = dict.fromkeys(names + others * bool(given["output_all_columns"]))
        self.length, self._rows = len(dataset), table_rows(dataset)
        self.specs, self._columns = [], []
        for name in self.layout:
            spec, column = _arrow_column(dataset, name, given["type"])
            self.specs.append(spec)
            self._columns.append(column)

    def _gather(self, rows: Integers, outs: Outs, draws: Draws) -> None:
        rows = rows if self._rows is None else self._rows[rows]
        for spec, column, out in zip(self.specs, self._columns, outs, strict=True):
            if out is None:
                continue
            if spec.kind is ValueKind.SLICES:
                out[:] = column.locate(rows)
            elif spec.array_type.kind in "if":
                copy_slices(column.locate(rows), np.arange(len(rows)), out)
            else:  # Arrow's `take` would first join all chunks
                out[:] = [column[row].as_py() for row in rows.tolist()]


def _arrow_column(dataset: Any, name: str, form: str | None) -> tuple[ValueSpec, Any]:
    """Return the type in which a column comes in this format, and what to read it from."""
    column = dataset.data.column(name)
    plain = {"bool": np.dtype(bool), "string": _OBJECT, "large_string": _OBJECT}
    if str(column.type) in plain and not column.null_count and form != "numpy":
        array_type = plain[str(column.type)]
        kind = ValueKind.STRINGS if array_type.hasobject else ValueKind.PYTHON
        return ValueSpec(kind, (), array_type), column
    chunks = chunks_of(dataset, name)
    if chunks.is_list:
        return _slices_spec(ArrowSequences(dataset, name)), chunks
    floats = np.float32 if form in ("torch", "numpy") else np.float64
    array_type = np.dtype(floats if chunks.stored.kind == "f" else np.int64)
    if form == "numpy" and array_type != chunks.stored:
        raise Unrecognised(f"its column {name!r} has one type in a row and another in a batch")
    return ValueSpec(ValueKind.PYTHON, (), array_type), chunks
