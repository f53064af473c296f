"""The on-disk format of a cache entry, which indexes one source file. It must stay readable.

    values that cannot be mapped where they are | the index, as JSON | a trailer

The rows are split into pieces, in each of which a column has one offset and stride.
"""

from __future__ import annotations

import functools
import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeAlias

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
_REMARKS = ("revision", "warnings")
ALIGNMENT = 64
OUTSIDE = "An entry of the cache points outside its file. Delete the cache."


class ColumnLocation(NamedTuple):
    """Where a column of a piece lies: row `r` is at `offset + r * stride` in the file `holder`."""

    holder: int
    offset: int
    stride: int
    heap: int = IN_CACHE
    """The file with the bytes of variable-size values. Each row then holds a start and a stop."""


Index: TypeAlias = dict[str, Any]
"""An entry's JSON."""


class StoredIndex(NamedTuple):
    contents: Index
    checksum: int
    ctime: int
    size: int
    """The size of the whole entry."""


class InGroup(NamedTuple):
    """Where an entry lies in a group, which holds those of many files."""

    group: str
    """The path under which the group is found and locked."""
    trailer: bytes
    offsets: tuple[int, int]
    """Those of its values and of its source's copy, by holder. Negative if there is no copy."""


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
    in_group: InGroup | None = None


def is_entry(memory: Array, size: int, checksum: int) -> bool:
    """Return whether a mapped entry has the rows of the one with this size and checksum."""
    if len(trailer := memory[-_TRAILER.size :].tobytes()) < _TRAILER.size:
        return False
    _, length, own, _ = _TRAILER.unpack(trailer)
    if (len(memory), own) == (size, checksum):
        return True
    # A pickled dataset may be older than its format's revision, which need not move its rows.
    text = memory[-_TRAILER.size - length : -_TRAILER.size].tobytes()
    if zlib.crc32(text) != own:
        return False
    index = {key: value for key, value in json.loads(text).items() if key not in _REMARKS}
    first = _as_text(index)
    return (len(memory) - length + len(first), zlib.crc32(first)) == (size, checksum)


def read_index(stream: IO[bytes]) -> StoredIndex | None:
    """Read the index at the end of an entry, or return None if the entry is damaged."""
    if (end := stream.seek(0, os.SEEK_END) - _TRAILER.size) < 0:
        return None
    stream.seek(end)
    ctime, length, checksum, magic = _TRAILER.unpack(stream.read(_TRAILER.size))
    if magic != _MAGIC or length > end:
        return None
    stream.seek(end - length)
    index = json.loads(text) if zlib.crc32(text := stream.read(length)) == checksum else {}
    if index.get("data") != end - length:
        return None
    return StoredIndex(index, checksum, ctime, end + _TRAILER.size)


def is_current(index: Index, file: File, revision: int) -> bool:
    return (index["source"], index.get("revision", 0)) == ([file.size, file.version], revision)


def reads_source(index: Index) -> bool:
    """Return whether any values are read from the source file itself."""
    return IN_SOURCE in index["places"][::4] or IN_SOURCE in index["places"][3::4]


def load_entry(path: str, file: File, revision: int) -> Entry | None:
    """Read an entry's index, or return None if the entry is missing, damaged or stale."""
    try:
        with open(path, "rb") as stream:
            index = read_index(stream)
    except OSError:
        return None
    if not (index and index.ctime == file.ctime and is_current(index.contents, file, revision)):
        return None
    return entry_of(index.contents, path, index.size, index.checksum)


def entry_of(
    index: Index, path: str, size: int, checksum: int, in_group: InGroup | None = None
) -> Entry:
    types = dict(
        _column(tuple(name), kind, dtype, tuple(shape), *facts)
        for name, kind, dtype, shape, *facts in index["columns"]
    )
    shape = len(types), len(index["pieces"]), len(ColumnLocation._fields)
    places = np.array(index["places"], np.int64).reshape(shape)
    warnings = index.get("warnings", ())
    return Entry(path, size, checksum, index["pieces"], types, places, warnings, in_group)


@functools.lru_cache(maxsize=1024)
def _column(name: Name, *facts: Any) -> tuple[Name, Type]:
    """Return the same objects for all files that agree, which keeps many entries small."""
    return name, Type(*facts)


def _as_text(index: Index) -> bytes:
    return json.dumps(index, separators=(",", ":")).encode()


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
        self._stream.write(bytes(-self._stream.tell() % ALIGNMENT))
        offset = self._stream.tell()
        self._stream.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
        return offset

    def finish(
        self, file: File, types: Mapping[Name, Type], revision: int, warnings: Sequence[str]
    ) -> None:
        index = {
            "source": [file.size, file.version],
            "data": self._stream.tell(),
            "pieces": self._pieces,
            "columns": [[name, *kind] for name, kind in types.items()],
            "places": [n for name in types for piece in self._places for n in piece[name]],
            # Left out if empty, so that an entry made again matches a pickled dataset's checksum.
            **({"revision": revision} if revision else {}),
            **({"warnings": warnings} if warnings else {}),
        }
        text = _as_text(index)
        self._stream.write(text + _TRAILER.pack(file.ctime, len(text), zlib.crc32(text), _MAGIC))
