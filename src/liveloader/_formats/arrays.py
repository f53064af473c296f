"""Named arrays of equal length as chunks of rows, which the readers of array formats share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._types import Array
from .cells import Cells, Chunk, Name, offsets_of, plain_cells
from .column_types import RAGGED, SPAN_BYTES, Type, check_columns
from .source import CHUNK_BYTES, Malformed, SourceFile

_OBJECT_BYTES = 8 << 10
"""The assumed size of a string or list in an object array."""
_LARGEST_CHUNK = 256 << 20
_SHOWN_LENGTHS = 6


class Rows(NamedTuple):
    """An array's shape and dtype, with a function that reads consecutive ranges of its rows."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]
    dtype_name: str | None = None
    """The name of the real dtype if NumPy lacks it, such as bfloat16."""
    together: int = 1
    """The number of rows that are compressed together, and take no longer to read than one."""

    @classmethod
    def of(cls, array: Array, dtype_name: str | None = None) -> Rows:
        return cls(array.shape, array.dtype, lambda start, stop: array[start:stop], dtype_name)


def with_rows(shapes: Mapping[Name, tuple[int, ...]], source: SourceFile) -> list[Name]:
    """Return the arrays that are columns. 0-d arrays are skipped, or refused if requested."""
    names = [name for name, shape in shapes.items() if shape]
    if not names or (source.parsing.columns and len(names) < len(shapes)):
        single = "".join(f" in {name[0]!r}" for name, shape in shapes.items() if name and not shape)
        raise Malformed(f"it holds no array with rows{single}.")
    check_columns(len(names))
    examples = {shapes[name][0]: name for name in reversed(names)}
    if len(examples) > 1:
        shown = itertools.islice(reversed(examples.items()), _SHOWN_LENGTHS)
        lengths = ", ".join(f"{'.'.join(name)!r} has {length}" for length, name in shown)
        raise Malformed(
            f"its arrays differ in length: {lengths}{', ...' * (len(examples) > _SHOWN_LENGTHS)}. "
            "Choose some with columns=, or if they are a model's weights, leave the file out."
        )
    return names


def by_field(array: Rows, source: SourceFile) -> dict[Name, Rows]:
    """Return the columns of a file's only array: its fields if it holds records, or else itself."""
    if not array.dtype.names:
        return {(): array}
    whole = array.read(0, array.shape[0]) if array.shape else np.zeros((), array.dtype)
    return {(field,): Rows.of(whole[field]) for field in source.select(array.dtype.names)}


def chunks_of(arrays: Mapping[Name, Rows], source: SourceFile) -> Iterator[Chunk]:
    names = with_rows({name: array.shape for name, array in arrays.items()}, source)
    columns = [arrays[name] for name in names]
    check_columns(sum(_leaves(array.dtype) for array in columns))
    rows = columns[0].shape[0]
    source.check_size(rows * sum(_row_size(array, SPAN_BYTES) for array in columns))
    row_size = sum(_row_size(array, _OBJECT_BYTES) for array in columns)
    together = min(max(array.together for array in columns), max(1, _LARGEST_CHUNK // row_size))
    step = max(1, CHUNK_BYTES // row_size // together) * together
    for start in range(0, rows, step):
        chunk: Chunk = {}
        for name, array in zip(names, columns, strict=True):
            chunk.update(_cells(name, array.read(start, min(rows, start + step)), array.dtype_name))
        yield chunk


def _leaves(dtype: np.dtype[Any]) -> int:
    return sum(_leaves(dtype[name].base) for name in dtype.names) if dtype.names else 1


def _row_size(array: Rows, object_size: int) -> int:
    """Return a row's bytes. Even an empty one takes room in an epoch's order, so it counts."""
    dtype = array.dtype
    size = max(dtype.itemsize, object_size * dtype.hasobject, SPAN_BYTES * (dtype.kind in "SU"))
    return max(1, math.prod(array.shape[1:]) * size)


def _cells(name: Name, values: Array, dtype_name: str | None) -> Iterator[tuple[Name, Cells]]:
    kind = values.dtype.kind
    if values.dtype.names:
        for field in values.dtype.names:
            yield from _cells((*name, field), values[field], None)
    elif kind in "biufc" and values.dtype.char not in "gG":
        declared = Type("number", dtype_name or values.dtype.name, values.shape[1:], declared=True)
        yield name, Cells(declared, len(values), values.tolist, values)
    elif kind == "O" and values.ndim == 1 and all(isinstance(v, np.ndarray) for v in values):
        items = np.concatenate(values.tolist())
        ragged = Type("number", dtype_name or items.dtype.name, (RAGGED, *items.shape[1:]), True)
        offsets = offsets_of(list(map(len, values)))
        yield name, Cells(ragged, len(values), values.tolist, items, offsets=offsets)
    elif kind in "OSUM":
        yield name, plain_cells((values.astype(str) if kind == "M" else values).tolist())
    else:
        which = f"its array {name[0]!r}" if name else "it"
        raise Malformed(f"{which} holds {values.dtype}, for which torch has no type.")
