"""A `FileDataset` as a source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._transforms.dense.stored import Stored, within
from ..._transforms.value_specs import ValueKind, ValueSpec
from ..._tree.identify import Unrecognised, attribute
from ..._types import Array, Integers
from .base import ColumnSource, Draws, Outs, SourceColumn
from .columns import encoded_column
from .encoded_images import FileColumnImages

_KINDS = {"tensor": ValueKind.TENSOR, "numpy": ValueKind.NUMPY, "strings": ValueKind.STRINGS}


def file_table(dataset: Any) -> Any:
    table = attribute(dataset, "_rows")
    if not hasattr(table, "gather"):
        raise Unrecognised("its reader is your own code")
    if not table.fields:
        raise Unrecognised("it has no rows")
    table.watch.forget()
    return table


def file_columns(dataset: Any) -> list[SourceColumn]:
    """Return empty columns with the types and shapes of a `FileDataset`'s fields."""
    images, columns = dataset._images.names if dataset._images else (), []
    for number, field in enumerate(dataset._rows.fields):
        if field.name in images and field.optional:
            raise Unrecognised("some of its samples have no image")
        kind = _KINDS.get(field.holder, ValueKind.PYTHON)
        model = Stored(np.empty((0, *field.shape), field.array_type))
        plain = SourceColumn(model, ValueSpec(kind, field.shape, field.array_type, field.dtype))
        columns.append(
            encoded_column(FileColumnImages(dataset, number)) if field.name in images else plain
        )
    return columns


class FileSource(ColumnSource):
    def __init__(self, columns: Sequence[SourceColumn], layout: Any, table: Any) -> None:
        super().__init__(columns, layout)
        self._table = table
        self._is_plain = all(column.program is None for column in columns)

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        if draws.inputs is not None:
            return super().fill(rows, slots, outs, draws)
        rows = within(rows, len(self._table))
        if slots is None and self._is_plain:
            self._table.gather(rows, outs)
            return None
        if self._is_plain:  # one part of a concatenation, so this may run many times a batch
            own = [None if out is None else np.empty_like(out[: len(rows)]) for out in outs]
            self._table.gather(rows, own)
            for out, values in zip(outs, own, strict=True):
                if out is not None:
                    out[slots] = values
            return None
        # The rows become a table of their own, which then goes through the transforms.
        arrays: list[Array | None] = [None] * len(outs)
        columns = list(self._columns)
        for number, (column, out) in enumerate(zip(self._columns, outs, strict=True)):
            if out is not None and isinstance(column.stored, Stored):
                model = column.stored.array
                array = arrays[number] = np.empty((len(rows), *model.shape[1:]), model.dtype)
                columns[number] = column._replace(stored=Stored(array))
        self._table.gather(rows, arrays)
        gathered = [None if array is None else out for array, out in zip(arrays, outs, strict=True)]
        ColumnSource(columns, self.layout).fill(np.arange(len(rows)), slots, gathered, draws)
        encoded = [out if array is None else None for array, out in zip(arrays, outs, strict=True)]
        return super().fill(rows, slots, encoded, draws)

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        return self._table.layout.sample(values)
