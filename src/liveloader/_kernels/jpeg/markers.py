"""Finding the markers in entropy-coded data, and removing its byte stuffing."""

from __future__ import annotations

from typing import Any

from ..jit import helper
from .instructions import I8, Code, inlined, lowest_bit, read8, write8

FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9


@inlined
def _markers(code: Code, at: Any) -> Any:
    """Return a bit for each of 64 bytes that starts a marker. This reads 65."""
    leads = code.compare(code.load(I8, 64, at), "==", -1)
    return code.mask(code.and_(leads, code.compare(code.load(I8, 64, at, 1), "!=", 0)))


@inlined
def _copy(code: Code, at: Any, to: Any) -> Any:
    """Copy 64 bytes, and return a bit for each that is 0xFF."""
    data = code.load(I8, 64, at)
    code.store(data, to)
    return code.mask(code.compare(data, "==", -1))


@helper
def is_terminated(at: int, end: int) -> bool:
    """Return whether the first marker other than a restart ends the image."""
    while at + 1 < end:
        while at + 64 < end:
            found = _markers(at)
            if found:
                at += lowest_bit(found)
                break
            at += 64
        if at + 1 < end and read8(at) == 0xFF:
            marker = read8(at + 1)
            if marker and marker & ~7 != FIRST_RESTART:
                return marker == _END_OF_IMAGE
        at += 1
    return False


@helper
def unstuff(at: int, end: int, to: int) -> tuple[int, int]:
    """Copy the data up to the next marker, and up to 64 bytes more.

    Return the address of the marker, or one too near `end` to hold any, and the bits copied.
    """
    start = to
    while True:
        while at + 64 < end:
            found = _copy(at, to)
            if found:
                at, to = at + lowest_bit(found), to + lowest_bit(found)
                break
            at, to = at + 64, to + 64
        if at + 1 >= end:
            break
        value = read8(at)
        if value == 0xFF:
            if read8(at + 1):
                break
            at += 1
        write8(to, value)
        at, to = at + 1, to + 1
    return at, 8 * (to - start)
