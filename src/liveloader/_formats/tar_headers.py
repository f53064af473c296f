"""The members of a tar in memory, as `tarfile` lists them, in a tenth of its time.

It reads ustar, GNU and pax headers, and of those only the name, the type and the size.
"""

from __future__ import annotations

import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import TypeAlias

from .source import Malformed

Member: TypeAlias = tuple[str, int, int, int, int]
"""A name, a type, the first of the headers that describe it, and its data's start and stop."""
FILE, FOLDER, SPARSE = tarfile.REGTYPE[0], tarfile.DIRTYPE[0], tarfile.GNUTYPE_SPARSE[0]
BLOCK = tarfile.BLOCKSIZE

_OLD_FILE, _CONTIGUOUS = tarfile.AREGTYPE[0], tarfile.CONTTYPE[0]
_LONG_NAME, _LONG_LINK, _GLOBAL = b"LKg"
_EXTENDING = frozenset(b"LKgxX")
_WITHOUT_DATA = frozenset(b"123456")
_ZEROS = bytes(BLOCK)
_PAX_KEYS = re.compile(rb" (path=|size=|GNU\.sparse\.)")
_ADLER = 65521


def members_of(data: memoryview, *, is_whole: bool = True) -> Iterator[Member]:
    """Yield the members, and last a nameless folder whose data starts at the end marker.

    Unless it `is_whole`, the tar may end without that marker.
    """
    place = first = 0
    shared: dict[bytes, bytes] = {}
    extended = shared
    while (header := data[place : place + BLOCK].tobytes()) != _ZEROS:
        if not (header or is_whole or place > len(data)):
            break
        size, kind, start = _size(header, place), header[156], place + BLOCK
        if kind in _EXTENDING:
            place = start + size + -size % BLOCK
            found = _extension(kind, data[start : start + size].tobytes(), start)
            if found and kind == _GLOBAL:
                extended = shared = shared | found
            elif found:
                extended = extended | found
            continue
        name = header[:100].partition(b"\0")[0]
        if kind != FILE and kind in (_OLD_FILE, _CONTIGUOUS):
            kind = FOLDER if kind == _OLD_FILE and name.endswith(b"/") else FILE
        if header[345] and kind != SPARSE:
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if extended:
            name, size = extended.get(b"path", name), int(extended.get(b"size", size))
            if b"sparse" in extended:
                name, kind = extended.get(b"GNU.sparse.name", name), SPARSE
            extended = shared
        if kind in _WITHOUT_DATA:
            size = 0
        yield name.decode("utf-8", "surrogateescape"), kind, first, start, start + size
        place = start + size + -size % BLOCK
        first = first if shared else place
    yield "", FOLDER, first, place, place


def _size(header: bytes, place: int) -> int:
    """Check a header, and return the size of the data after it."""
    try:
        stated = int(header[148:156].partition(b"\0")[0], 8)
        if header[124] == 0x80:  # GNU's way to write 8 GiB or more
            size = int.from_bytes(header[125:136], "big")
        else:
            size = int(header[124:136].partition(b"\0")[0].strip() or b"0", 8)
    except (ValueError, IndexError):
        raise _damaged(place) from None
    # The low half of an Adler-32 is one more than the bytes' sum. The sum's own field counts as
    # eight spaces. Some old writers add the bytes up as signed ones.
    error = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 256 - stated
    is_sum = not error % _ADLER or not (error - 256 * sum(b >> 7 for b in header)) % _ADLER
    if not is_sum or size < 0 or len(header) < BLOCK:
        raise _damaged(place)
    return size


def _extension(kind: int, data: bytes, place: int) -> dict[bytes, bytes]:
    """Return what a GNU or pax header says of the members after it, by pax's keywords."""
    if kind == _LONG_NAME:
        return {b"path": data.partition(b"\0")[0]}
    found: dict[bytes, bytes] = {}
    if kind == _LONG_LINK or not _PAX_KEYS.search(data):  # most hold only times
        return found
    start = 0
    while start < len(data) and data[start]:
        length = data[start : start + 20].partition(b" ")[0]
        if not length.isdigit() or int(length) <= len(length):
            raise _damaged(place + start)
        stop = start + int(length)
        key, _, value = data[start + len(length) + 1 : stop - 1].partition(b"=")
        if key == b"size" and not value.isdigit():
            raise _damaged(place + start)
        if key in (b"path", b"size", b"GNU.sparse.name"):
            found[key] = value.rstrip(b"/")
        if key.startswith(b"GNU.sparse."):
            found[b"sparse"] = b""
        start = stop
    return found


def _damaged(place: int) -> Malformed:
    if not place:
        return Malformed("it does not begin with a tar header, so it is damaged or not a tar.")
    return Malformed(f"it is truncated or damaged at byte {place:,}.")
