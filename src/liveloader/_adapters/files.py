"""A `FileDataset` as a source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._fusion import Stored, within
from .._types import Integers
from .forms import Form, Kind
from .sources import Column, Draws, Outs, Table
from .stock import Unrecognised, attribute

_KINDS = {"tensor": Kind.TENSOR, "numpy": Kind.NUMPY, "strings": Kind.STRINGS}


def file_table(dataset: Any) -> Any:
    table = attribute(dataset, "_rows")
    if not hasattr(table, "gather"):
        raise Unrecognised("its reader is your own code")
    if not table.fields:
        raise Unrecognised("it has no rows")
    table.watch.forget()
    return table


def file_columns(table: Any) -> list[Column]:
    """They hold no rows, and only show what one is like."""
    return [
        Column(
            Stored(np.empty((0, *field.shape), field.array_type)),
            Form(_KINDS.get(field.holder, Kind.PYTHON), field.shape, field.array_type, field.dtype),
        )
        for field in table.fields
    ]


class Filed(Table):
    def __init__(self, columns: Sequence[Column], layout: Any, table: Any) -> None:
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
        # The rows become a table of their own, which then goes through the transforms.
        arrays, columns = [], []
        for column, out in zip(self._columns, outs, strict=True):
            model = column.stored.array
            array = np.empty((0 if out is None else len(rows), *model.shape[1:]), model.dtype)
            arrays.append(None if out is None else array)
            columns.append(column._replace(stored=Stored(array)))
        self._table.gather(rows, arrays)
        return Table(columns, self.layout).fill(np.arange(len(rows)), slots, outs, draws)

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        return self._table.layout.sample(values)
