"""The on-disk format of a cache entry, which indexes one source file. It must stay readable.

    values that cannot be mapped where they are | the index, as JSON | a trailer

The rows are split into pieces, in each of which a column has one offset and stride.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np

from .._formats.cells import Name, Packed
from .._formats.column_types import Type
from .._formats.source import folded
from .._types import Array
from .file import File

VERSION = 1
IN_CACHE, IN_SOURCE = 0, 1
_MAGIC = b"liveloader rows%c" % VERSION
_TRAILER = struct.Struct(f"<qQI{len(_MAGIC)}s")
"""The end of an entry: the source's ctime, the index's length and checksum, and the magic."""
_ALIGNMENT = 64


class ColumnLocation(NamedTuple):
    """Where a column of a piece lies: row `r` is at `offset + r * stride` in the file `holder`."""

    holder: int
    offset: int
    stride: int
    heap: int = IN_CACHE
    """The file with the bytes of variable-size values. Each row then holds a start and a stop."""


class Entry(NamedTuple):
    path: str
    size: int
    checksum: int
    pieces: list[int]
    """The number of rows in each piece."""
    types: dict[Name, Type]
    places: Array
    """The `ColumnLocation`s as an array of shape [columns, pieces, 4]."""
    warnings: Sequence[str] = ()


def checksum_of(memory: Array) -> int | None:
    """Return the checksum in a mapped entry's trailer, or None if the entry is too short."""
    trailer = memory[-_TRAILER.size :].tobytes()
    return _TRAILER.unpack(trailer)[2] if len(trailer) == _TRAILER.size else None


def load_entry(path: str, file: File, revision: int) -> Entry | None:
    """Read an entry's index, or return None if the entry is missing, damaged or stale."""
    try:
        with open(path, "rb") as stream:
            end = stream.seek(-_TRAILER.size, os.SEEK_END)
            ctime, length, checksum, magic = _TRAILER.unpack(stream.read(_TRAILER.size))
            if (magic, ctime) != (_MAGIC, file.ctime) or length > end:
                return None
            stream.seek(end - length)
            text = stream.read(length)
    except OSError:
        return None
    index = json.loads(text) if zlib.crc32(text) == checksum else {}
    if (index.get("source"), index.get("data")) != ([file.size, file.version], end - length):
        return None
    if index.get("revision", 0) != revision:
        return None
    types = {
        tuple(name): Type(kind, dtype, tuple(shape), *facts)
        for name, kind, dtype, shape, *facts in index["columns"]
    }
    shape = len(types), len(index["pieces"]), len(ColumnLocation._fields)
    places = np.array(index["places"], np.int64).reshape(shape)
    size, warnings = end + _TRAILER.size, index.get("warnings", ())
    return Entry(path, size, checksum, index["pieces"], types, places, warnings)


class Writer:
    """Writer of one cache entry. Values that are views of the mapped `source` are not copied."""

    def __init__(self, stream: IO[bytes], source: Array | None) -> None:
        self._stream, self._source = stream, source
        self._pieces: list[int] = []
        self._places: list[dict[Name, ColumnLocation]] = []

    def add(self, rows: int, columns: Mapping[Name, Packed]) -> None:
        places, small = {}, {}
        for name, (data, spans) in sorted(columns.items(), key=lambda c: [*map(folded, c[0])]):
            offset = self._offset_in_source(data)
            if spans is not None:
                heap = IN_CACHE if offset is None else IN_SOURCE
                offset = self._write(data) if offset is None else offset
                small[name] = np.where(spans < 0, spans, spans + offset), heap
            elif offset is not None:
                places[name] = ColumnLocation(IN_SOURCE, offset, data.strides[0])
            elif data.ndim > 1:
                places[name] = ColumnLocation(IN_CACHE, self._write(data), data[0].nbytes)
            else:
                small[name] = data, IN_CACHE
        places.update(self._write_records(rows, small))
        if self._places and self._continues(places):
            self._pieces[-1] += rows
        else:
            self._pieces.append(rows)
            self._places.append(places)

    def _write_records(
        self, rows: int, columns: Mapping[Name, tuple[Array, int]]
    ) -> dict[Name, ColumnLocation]:
        """Write small columns interleaved by row, so that reading a row touches memory once."""
        record = np.dtype([("", data.dtype, data.shape[1:]) for data, _ in columns.values()])
        records = np.empty(rows, record)
        for field, (data, _) in zip(record.names or (), columns.values(), strict=True):
            records[field] = data
        start = self._write(records) if columns else 0
        return {
            name: ColumnLocation(IN_CACHE, start + field[1], record.itemsize, heap)
            for (name, (_, heap)), field in zip(
                columns.items(), (record.fields or {}).values(), strict=True
            )
        }

    def _continues(self, places: Mapping[Name, ColumnLocation]) -> bool:
        rows = self._pieces[-1]
        return all(
            places[name] == last._replace(offset=last.offset + rows * last.stride)
            for name, last in self._places[-1].items()
        )

    def _offset_in_source(self, data: Array) -> int | None:
        if self._source is None or not data.size:
            return None
        offset = data.ctypes.data - self._source.ctypes.data
        is_usable = data[:1].flags.c_contiguous and data.strides[0] >= 0
        return offset if is_usable and 0 <= offset < len(self._source) else None

    def _write(self, data: Array) -> int:
        self._stream.write(bytes(-self._stream.tell() % _ALIGNMENT))
        offset = self._stream.tell()
        self._stream.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
        return offset

    def finish(
        self, file: File, types: Mapping[Name, Type], revision: int, warnings: Sequence[str]
    ) -> None:
        size = self._stream.tell()
        index = {
            "source": [file.size, file.version],
            "data": size,
            "pieces": self._pieces,
            "columns": [[name, *kind] for name, kind in types.items()],
            "places": [n for name in types for piece in self._places for n in piece[name]],
            # Left out if empty, so that an entry made again matches a pickled dataset's checksum.
            **({"revision": revision} if revision else {}),
            **({"warnings": warnings} if warnings else {}),
        }
        text = json.dumps(index, separators=(",", ":")).encode()
        if size:  # after a power cut, a whole index must not point at values that were lost
            self._stream.flush()
            os.fsync(self._stream.fileno())
        self._stream.write(text + _TRAILER.pack(file.ctime, len(text), zlib.crc32(text), _MAGIC))
