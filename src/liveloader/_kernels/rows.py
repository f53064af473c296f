"""Gathering rows that lie far apart, in one array or in many mapped files."""

from __future__ import annotations

from .._types import Array, Integers
from .jit import helper, kernel
from .simd import copy_bytes, prefetch_address

_BLOCK = 32
"""The number of rows that are prefetched while those before them are copied."""
_LINE, _PREFETCHED = 64, 256


@helper
def _piece_of(row: int, ends: Integers) -> int:
    """Return the piece that holds a row, by a bisection with no branch to mispredict."""
    first, count = 0, len(ends)
    while count > 1:
        half = count >> 1
        first += half * (ends[first + half - 1] <= row)
        count -= half
    return first


@kernel
def gather(
    rows: Integers, ends: Integers, run: Array, mapped: Integers, parts: Array, sources: Integers
) -> bool:
    """Copy fields of rows out of mapped files. Return False if a file is not mapped.

    `run` has each piece's slot, origin and stride. `parts` has the start and size of each wanted
    field within a row, and the address of its output. `sources` is scratch space.
    """
    first = parts[0, 0]
    last = min(parts[-1, 0] + parts[-1, 1], first + _PREFETCHED) - 1
    for block in range(-_BLOCK, len(rows), _BLOCK):
        for place in range(block + _BLOCK, min(block + 2 * _BLOCK, len(rows))):
            piece = _piece_of(rows[place], ends)
            base = mapped[run[0, piece]]
            if base == 0:
                return False
            source = base + run[1, piece] + rows[place] * run[2, piece]
            sources[place] = source
            for offset in range(first, last, _LINE):
                prefetch_address(source + offset)
            prefetch_address(source + last)
        places = range(max(block, 0), min(block + _BLOCK, len(rows)))
        for part in range(len(parts)):
            start, size, out = parts[part, 0], parts[part, 1], parts[part, 2]
            # A size that the compiler knows makes a copy one instruction, and not a call.
            if size == 4:
                for place in places:
                    copy_bytes(out + place * 4, sources[place] + start, 4)
            elif size == 8:
                for place in places:
                    copy_bytes(out + place * 8, sources[place] + start, 8)
            else:
                for place in places:
                    copy_bytes(out + place * size, sources[place] + start, size)
    return True


@kernel
def take(source: Array, size: int, rows: Integers, out: Array) -> bool:
    """Copy rows of `size` bytes between flat arrays. Return False if one is out of range."""
    count, first, to = len(source) // size, source.ctypes.data, out.ctypes.data
    last = min(size, _PREFETCHED) - 1
    for place in range(len(rows)):
        coming = first + rows[min(place + _BLOCK, len(rows) - 1)] * size
        for offset in range(0, last, _LINE):
            prefetch_address(coming + offset)
        prefetch_address(coming + last)
        if not 0 <= rows[place] < count or (place + 1) * size > len(out):
            return False
        copy_bytes(to + place * size, first + rows[place] * size, size)
    return True
