"""One file of entries: a hash table, and records that are only ever added. It is a stored format.

    header | a bucket's newest record, for each bucket | records

A record is linked in once it is whole, so readers need no lock and a kill harms nobody. Nothing is
evicted: under shuffling, what has just been used is the least likely to be needed next.
"""

from __future__ import annotations

import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._types import Array, Integers

VERSION = 1
_MAGIC = b"liveloader kept%c" % VERSION
_HEADER = struct.Struct("<16s4Q16x")
_RECORD = struct.Struct("<16s16sQQI12x")
_LINK = struct.Struct("<Q")
_ALIGNMENT = 64
"""The alignment of records. At least as many spare bytes follow each record's data."""
_RETIRED = bytes(16)
_BYTES_PER_BUCKET, _MAX_BUCKETS = 2048, 1 << 22
_SUMS = 1021
"""The number of a checksum's sums: a prime, so that swapped words or pages change them."""


class ArenaHeader(NamedTuple):
    magic: bytes
    buckets: int
    end: int
    entries: int
    retired: int
    """The bytes of records that are stale or damaged."""


class _Record(NamedTuple):
    key: bytes
    stamp: bytes
    older: int
    length: int
    checksum: int


def new_header(budget: int) -> tuple[bytes, int]:
    """Return the header of an empty arena, and the size of that arena's file."""
    buckets = 8 * max(1, min(_MAX_BUCKETS, budget // _BYTES_PER_BUCKET) // 8)
    end = _HEADER.size + _LINK.size * buckets
    return _HEADER.pack(_MAGIC, buckets, end, 0, 0), end


def room_for(length: int) -> int:
    return _RECORD.size + ((length + 2 * _ALIGNMENT - 1) & -_ALIGNMENT)


class Arena:
    """An open arena, which owns `descriptor`. One `in_memory` is read in place, unchecked."""

    def __init__(self, descriptor: int, *, in_memory: bool) -> None:
        self.descriptor, self.in_memory = descriptor, in_memory
        self.notes: dict[tuple[str, int], Integers] = {}
        """For each namespace and column, the table of the addresses at which entries were found."""
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._memory: Array | None = None
        self._map: mmap.mmap | None = None
        if in_memory:
            self._map = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
            self._memory = np.frombuffer(self._map, np.uint8)
        header = self.header()
        self._buckets = header.buckets if header else 0

    def _read(self, offset: int, size: int) -> bytes:
        """Read bytes of the file, with zeros for those past its end."""
        if self._map is not None:
            return self._map[offset : offset + size]
        return os.pread(self.descriptor, size, offset & (2**62 - 1)).ljust(size, b"\0")

    def _write(self, offset: int, data: bytes | Array) -> None:
        # Not through a mapping, where a lack of room would be a signal and not an error.
        rest = memoryview(data)  # type: ignore[arg-type]
        while len(rest):
            written = os.pwrite(self.descriptor, rest, offset)
            rest, offset = rest[written:], offset + written

    def header(self) -> ArenaHeader | None:
        header = ArenaHeader(*_HEADER.unpack(self._read(0, _HEADER.size)))
        size = os.fstat(self.descriptor).st_size
        is_sound = header.magic == _MAGIC and 0 < _LINK.size * header.buckets < header.end <= size
        return header if is_sound else None

    def _bucket(self, key: bytes) -> int:
        return _HEADER.size + _LINK.size * (int.from_bytes(key[:8], "little") % self._buckets)

    def find(self, key: bytes) -> tuple[int, _Record] | None:
        (offset,) = _LINK.unpack(self._read(self._bucket(key), _LINK.size))
        while offset:
            record = _Record._make(_RECORD.unpack(self._read(offset, _RECORD.size)))
            if record.key == key:
                return None if record.stamp == _RETIRED else (offset, record)
            offset = record.older if record.older < offset else 0
        return None

    def data(self, offset: int, record: _Record, empty: Callable[[int], Array]) -> Array | None:
        """Return a record's data, or None if the data is damaged."""
        start = offset + _RECORD.size
        if self._memory is not None:
            return self._memory[start : start + record.length]
        if start + record.length > os.fstat(self.descriptor).st_size:
            return None
        data = empty(record.length)
        os.preadv(self.descriptor, [data.data], start)
        return data if _checksum(record.key, data) == record.checksum else None

    # These need the lock.

    def add(self, header: ArenaHeader, key: bytes, stamp: bytes, data: Array) -> None:
        bucket, end = self._bucket(key), header.end + room_for(len(data))
        (older,) = _LINK.unpack(self._read(bucket, _LINK.size))
        checksum = 0 if self._memory is not None else _checksum(key, data)
        self._write(header.end, _RECORD.pack(key, stamp, older, len(data), checksum))
        self._write(header.end + _RECORD.size, data)
        self._write(end - 1, b"\0")
        self._write(0, _HEADER.pack(*header._replace(end=end, entries=header.entries + 1)))
        self._write(bucket, _LINK.pack(header.end))

    def retire(self, header: ArenaHeader, offset: int, record: _Record) -> None:
        self._write(offset + len(record.key), _RETIRED)
        retired = min(header.end, header.retired + room_for(record.length))
        self._write(
            0, _HEADER.pack(*header._replace(entries=max(0, header.entries - 1), retired=retired))
        )


def _checksum(key: bytes, data: Array) -> int:
    """Return a CRC of strided sums of words, which is far quicker than one of the bytes."""
    whole = len(data) - len(data) % (8 * _SUMS)
    sums = data[:whole].view(np.uint64).reshape(-1, _SUMS).sum(axis=0)
    return zlib.crc32(key + sums.tobytes() + data[whole:].tobytes())
