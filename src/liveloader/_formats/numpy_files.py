"""Readers of .npy and .npz files."""

from __future__ import annotations

import contextlib
import io
import struct
import threading
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

from .._types import Array
from .arrays import Rows, by_field, chunks_of
from .cells import Chunk, Name
from .column_types import check_columns
from .outlines import Outline, ReadRange
from .source import Malformed, SourceFile
from .stored_arrays import HEAD_BYTES, StoredArray, outline_arrays

_ZIP_HEADER = struct.Struct("<26xHH")
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED = 1
_STREAM_BYTES = 64 << 10
"""The memory that an open compressed member takes. Smaller ones are read at once."""
_PRELUDE, _MAX_HEADER = 12, 1 << 20
_header_lock = threading.Lock()
"""A lock for NumPy's header parser, whose `ast` is not thread-safe in some Python releases."""


def read_npy(source: SourceFile) -> Iterator[Chunk]:
    with open(source.path, "rb") as file:
        array, fortran = _header(file)
    _check_given_type(array, source)
    return chunks_of(by_field(_mapped(array, fortran, source.memory), source), source)


def outline_npy(read: ReadRange, size: int, source: SourceFile) -> Outline | None:
    head = read(0, min(size, HEAD_BYTES))
    if len(head) < (stop := min(size, _header_size(head))):
        head += read(len(head), stop)
    array, fortran = _header(io.BytesIO(head))
    _check_given_type(array, source)
    has_titles = len(array.dtype.fields or ()) > len(array.dtype.names or ())  # which JSON loses
    return None if fortran or has_titles else outline_arrays({(): array}, size, source)


def _check_given_type(array: StoredArray, source: SourceFile) -> None:
    if (given := source.parsing.dtype) and np.dtype(given).name != array.dtype.name:
        raise Malformed(
            f"it holds {array.dtype.name}, not {np.dtype(given).name}. A .npy file needs no dtype=."
        )


def read_npz(source: SourceFile) -> Iterator[Chunk]:
    with zipfile.ZipFile(source.path) as archive, contextlib.ExitStack() as streams:
        members = {
            info.filename.removesuffix(".npy"): info
            for info in archive.infolist()
            if info.filename.endswith(".npy")
        }
        chosen = {name: members[name] for name in source.select(members)}
        check_columns(len(chosen))
        source.check_size(sum(info.file_size for info in chosen.values() if info.compress_type))
        arrays: dict[Name, Rows] = {
            (name,): _member_rows(archive, info, streams, source) for name, info in chosen.items()
        }
        yield from chunks_of(arrays, source)


def _member_rows(
    archive: zipfile.ZipFile,
    info: zipfile.ZipInfo,
    streams: contextlib.ExitStack,
    source: SourceFile,
) -> Rows:
    if info.flag_bits & _ENCRYPTED or info.compress_type not in _ZIP_METHODS:
        raise Malformed(
            f"its member {info.filename!r} is encrypted, or compressed in a way that Python's "
            "zipfile cannot undo. Unpack it, and save the arrays with np.savez."
        )
    with contextlib.ExitStack() as opened:
        stream = opened.enter_context(archive.open(info))
        array, fortran = _header(stream)
        array.check_within(info.file_size)
        if info.compress_type == zipfile.ZIP_STORED:
            extras = _ZIP_HEADER.unpack_from(source.memory.data, info.header_offset)
            start = info.header_offset + _ZIP_HEADER.size + sum(extras)
            return _mapped(array, fortran, source.memory[start:])
        if fortran or array.size() < _STREAM_BYTES:  # in Fortran order, no row is whole sooner
            memory = np.frombuffer(stream.read(array.size()), np.uint8)
            return _mapped(array._replace(offset=0), fortran, memory)
        streams.push(opened.pop_all())

    def read(start: int, stop: int) -> Array:
        data = stream.read((stop - start) * array.row_size())
        return np.frombuffer(data, array.dtype).reshape(stop - start, *array.shape[1:])

    return Rows(array.shape, array.dtype, read)


def _header_size(head: bytes) -> int:
    """Return the size of a .npy header from its first bytes."""
    end = 10 if npy.read_magic(io.BytesIO(head))[0] == 1 else _PRELUDE
    if (size := end + int.from_bytes(head[8:end], "little")) > _MAX_HEADER:
        raise Malformed(
            f"its header takes {size:,} bytes, and the limit is {_MAX_HEADER:,}. Save the values "
            "of many fields as one array."
        )
    return size


def _header(stream: IO[bytes]) -> tuple[StoredArray, bool]:
    """Read a .npy header. Return its array, and whether that is in Fortran order."""
    head = stream.read(_PRELUDE)
    header = io.BytesIO(head + stream.read(max(0, _header_size(head) - len(head))))
    version = npy.read_magic(header)[0]
    read_header = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
    with _header_lock:
        shape, fortran, dtype = read_header(header, max_header_size=_MAX_HEADER)
    if version == 3 and dtype.names:  # which differs from 2 only in being UTF-8
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    if dtype.hasobject:
        raise Malformed(
            "it holds pickled Python objects, and loading those can run any code. Save plain "
            "arrays; or if you trust the file, load it yourself in reader=."
        )
    if min(shape, default=0) < 0:
        raise Malformed(f"it is damaged: its header gives the shape {shape}.")
    return StoredArray(header.tell(), shape, dtype), fortran


def _mapped(array: StoredArray, fortran: bool, memory: Array) -> Rows:
    values = array.view(memory)
    return Rows.of(values.reshape(array.shape[::-1]).T if fortran else values)
