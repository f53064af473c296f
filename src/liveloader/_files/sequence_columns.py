"""A `FileDataset`'s columns of lists or arrays, as sequences that are copied by slices."""

from __future__ import annotations

from typing import Any

from .._tree.slices import SequenceColumn, Slices, empty_table
from .._types import Array, Integers
from .table import Table


class FileSequences(SequenceColumn):
    def __init__(self, table: Table, number: int) -> None:
        field = table.fields[number]
        assert field.dtype is not None
        name = field.name[0] if len(field.name) == 1 else field.name or None
        super().__init__(name, len(table), field.dtype, field.stored.shape[1:])
        self._table, self._number = table, number

    def _locate(self, rows: Integers) -> Slices:
        outs: list[Array | None] = [None] * len(self._table.fields)
        table = outs[self._number] = empty_table(len(rows))
        return Slices(table, self._table.gather(rows, outs, (self._number,)))


def sequence_columns(table: Table) -> dict[Any, SequenceColumn]:
    columns = [FileSequences(table, n) for n, each in enumerate(table.fields) if each.is_sequence()]
    return {column.name: column for column in columns}
