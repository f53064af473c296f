"""The format of a decoded block in the cache.

    a record for each row | the values that have no fixed size | a trailer

The records' layout follows from the types alone, so a row's place is known before it is fetched.
"""

from __future__ import annotations

import itertools
import os
import struct
from collections.abc import Sequence
from typing import IO

import numpy as np

from ..._formats.cells import Packed
from ..._types import Array

_MAGIC = b"liveloader block"
_TRAILER = struct.Struct(f"<QQ{len(_MAGIC)}s")
"""The size of the records, the size of the file, and the magic."""


def size_of(records: int, heap: int) -> int:
    """Return the size of a block file, from that of its records and of its other values."""
    return records + heap + _TRAILER.size


def is_whole(memory: Array, records: int) -> bool:
    return memory[-_TRAILER.size :].tobytes() == _TRAILER.pack(records, len(memory), _MAGIC)


class BlockWriter:
    def __init__(self, stream: IO[bytes], rows: int, sizes: Sequence[int]) -> None:
        """`sizes` has the bytes that each column takes in a record."""
        self._stream, self._sizes = stream, sizes
        self._records = self._end = rows * sum(sizes)
        self._position = 0

    def add(self, rows: int, columns: Sequence[Packed]) -> None:
        shifts = self._write_heaps(columns)
        values = [
            data if spans is None else np.where(spans < 0, spans, spans + shifts[id(data)])
            for data, spans in columns
        ]
        parts = [np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in values]
        if [len(part) for part in parts] != [rows * size for size in self._sizes]:
            raise ValueError("its values do not have the size of their types")
        records = parts[0] if len(parts) == 1 else np.empty(rows * sum(self._sizes), np.uint8)
        starts = itertools.accumulate(self._sizes, initial=0)
        for part, start, size in zip(parts, starts, self._sizes, strict=False):
            if size and len(parts) > 1:
                field = np.ndarray(rows, f"V{size}", records.data, start, (sum(self._sizes),))
                field[:] = part.view(field.dtype)
        self._position = self._write(self._position, records)

    def _write_heaps(self, columns: Sequence[Packed]) -> dict[int, int]:
        """Write the used part of each heap once, and return how far its offsets have moved."""
        used: dict[int, tuple[Array, list[int]]] = {}
        for data, spans in columns:
            if spans is not None:
                ends = used.setdefault(id(data), (data, []))[1]
                if len(present := spans[spans[:, 0] >= 0]):
                    ends += int(present.min()), int(present.max())
        shifts = {}
        for key, (data, ends) in used.items():
            start, stop = min(ends, default=0), max(ends, default=0)
            shifts[key] = self._end - start
            self._end = self._write(self._end, data[start:stop])
        return shifts

    def _write(self, position: int, data: Array) -> int:
        self._stream.seek(position)
        self._stream.write(np.ascontiguousarray(data).data)
        return position + data.nbytes

    def finish(self) -> None:
        self._stream.flush()
        os.fsync(self._stream.fileno())  # after a power cut, a trailer must not outlast the values
        self._stream.seek(self._end)
        self._stream.write(_TRAILER.pack(self._records, size_of(self._end, 0), _MAGIC))
