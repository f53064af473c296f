"""Readers of .npy and .npz files, and the chunking of named arrays that other readers share."""

from __future__ import annotations

import contextlib
import math
import struct
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from .._types import Array
from .cells import Cells, Chunk, Name, offsets_of, plain_cells
from .column_types import RAGGED, Type
from .source import CHUNK_BYTES, Malformed, SourceFile

_ZIP_HEADER = struct.Struct("<26xHH")
_MAX_HEADER = 1 << 20
_header_lock = threading.Lock()
"""A lock for NumPy's header parser, whose `ast` is not thread-safe in some Python releases."""
_OBJECT_BYTES = 8 << 10
"""The assumed size of a string or list in an object array."""


class Rows(NamedTuple):
    """An array's shape and dtype, with a function that reads consecutive ranges of its rows."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]
    dtype_name: str | None = None
    """The name of the real dtype if NumPy lacks it, such as bfloat16."""

    @classmethod
    def of(cls, array: Array, dtype_name: str | None = None) -> Rows:
        return cls(array.shape, array.dtype, lambda start, stop: array[start:stop], dtype_name)


def chunks_of(arrays: Mapping[Name, Rows], source: SourceFile) -> Iterator[Chunk]:
    """Yield the arrays in chunks of rows. 0-d arrays are skipped, or refused if requested."""
    columns = {name: array for name, array in arrays.items() if array.shape}
    if not columns or (source.parsing.columns and len(columns) < len(arrays)):
        single = "".join(f" in {name[0]!r}" for name in arrays.keys() - columns.keys() if name)
        raise Malformed(f"it holds no array with rows{single}.")
    if len({array.shape[0] for array in columns.values()}) > 1:
        lengths = ", ".join(f"{name[0]!r} has {array.shape[0]}" for name, array in columns.items())
        raise Malformed(f"its arrays differ in length: {lengths}. Choose some with columns=.")
    rows = next(iter(columns.values())).shape[0]
    source.check_size(sum(math.prod(a.shape) * a.dtype.itemsize for a in columns.values()))
    row_size = sum(
        math.prod(a.shape[1:]) * (_OBJECT_BYTES if a.dtype.hasobject else a.dtype.itemsize)
        for a in columns.values()
    )
    step = max(1, CHUNK_BYTES // row_size if row_size else rows)
    for start in range(0, rows, step):
        chunk: Chunk = {}
        for name, array in columns.items():
            chunk.update(_cells(name, array.read(start, min(rows, start + step)), array.dtype_name))
        yield chunk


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


def read_npy(source: SourceFile) -> Iterator[Chunk]:
    with open(source.path, "rb") as file:
        rows = _npy_rows(file, source.memory, source)
    if (given := source.parsing.dtype) and np.dtype(given).name != rows.dtype.name:
        raise Malformed(
            f"it holds {rows.dtype.name}, not {np.dtype(given).name}. A .npy file needs no dtype=."
        )
    if rows.dtype.names:
        whole = rows.read(0, rows.shape[0]) if rows.shape else np.zeros((), rows.dtype)
        fields = source.select(rows.dtype.names)
        return chunks_of({(field,): Rows.of(whole[field]) for field in fields}, source)
    return chunks_of({(): rows}, source)


def read_npz(source: SourceFile) -> Iterator[Chunk]:
    with zipfile.ZipFile(source.path) as archive, contextlib.ExitStack() as streams:
        members = {
            info.filename.removesuffix(".npy"): info
            for info in archive.infolist()
            if info.filename.endswith(".npy")
        }
        arrays: dict[Name, Rows] = {}
        for name in source.select(members):
            info, memory = members[name], None
            if info.compress_type == zipfile.ZIP_STORED:
                extras = _ZIP_HEADER.unpack_from(source.memory.data, info.header_offset)
                start = info.header_offset + _ZIP_HEADER.size + sum(extras)
                memory = source.memory[start : start + info.file_size]
            arrays[name,] = _npy_rows(streams.enter_context(archive.open(info)), memory, source)
        yield from chunks_of(arrays, source)


def _npy_rows(stream: IO[bytes], memory: Array | None, source: SourceFile) -> Rows:
    """Parse a .npy stream. `memory` is its mapped bytes, or None if it is compressed."""
    version = npy.read_magic(stream)[0]
    read_header = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
    with _header_lock:
        shape, fortran, dtype = read_header(stream, max_header_size=_MAX_HEADER)
    if version == 3 and dtype.names:  # which differs from 2 only in being UTF-8
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    if dtype.hasobject:
        raise Malformed(
            "it holds pickled Python objects, and loading those can run any code. Save plain "
            "arrays; or if you trust the file, load it yourself in reader=."
        )
    size, start = math.prod(shape) * dtype.itemsize, stream.tell()

    def read(start: int, stop: int) -> Array:
        data = stream.read((stop - start) * size // shape[0])
        return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])

    if memory is None and not fortran:
        return Rows(shape, dtype, read)
    if memory is None:  # no row is whole before the last bytes
        source.check_size(size)
        memory, start = np.frombuffer(stream.read(size), np.uint8), 0
    if len(memory) < start + size:
        raise Malformed(
            f"it is truncated: an array of shape {shape} takes {size:,} bytes, and "
            f"{len(memory) - start:,} are there."
        )
    return Rows.of(np.ndarray(shape, dtype, memory.data, start, order="F" if fortran else "C"))
