"""The on-disk format of a group, which holds the entries of many files in one.

    each member's values, and a copy of its source | all members, as JSON | a trailer

So a few hundred files share one lock, one read when a dataset is made, and one mapping.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Mapping
from typing import IO, NamedTuple

from .._types import Array
from .entries import ALIGNMENT, VERSION, Entry, Index, InGroup, entry_of

_MAGIC = b"liveloader group%c" % VERSION
_TRAILER = struct.Struct(f"<QQI{len(_MAGIC)}s")
"""The end of a group: the offset, length and checksum of its JSON, and the magic."""
_BLOCK = 1 << 20
NOT_COPIED = -1


class Member(NamedTuple):
    path: str | None
    """The path of a local source. A URL is not stored, since it may hold a secret."""
    ctime: int
    checksum: int
    """That of the index, as an entry of its own would have it."""
    contents: Index
    values_at: int
    source_at: int


class EntryGroup(NamedTuple):
    path: str
    trailer: bytes
    members: Mapping[str, Member]
    """By the name that each entry would have as a file of its own."""

    def entry(self, name: str, found_under: str) -> Entry:
        _, _, checksum, index, values_at, source_at = self.members[name]
        place = InGroup(found_under, self.trailer, (values_at, source_at))
        return entry_of(index, self.path, index["data"], checksum, place)


def is_group(memory: Array, trailer: bytes) -> bool:
    """Return whether a mapped file is the whole group that has this trailer."""
    start, length, _, _ = _TRAILER.unpack(trailer)
    return memory[start + length :].tobytes() == trailer


def load_group(path: str) -> EntryGroup:
    """Read a group's members. It has none if it is missing or damaged."""
    try:
        with open(path, "rb") as stream:
            end = stream.seek(-_TRAILER.size, os.SEEK_END)
            start, length, checksum, magic = _TRAILER.unpack(trailer := stream.read(_TRAILER.size))
            if (magic, start + length) != (_MAGIC, end):
                return EntryGroup(path, b"", {})
            stream.seek(start)
            text = stream.read(length)
    except OSError:
        return EntryGroup(path, b"", {})
    members = json.loads(text) if zlib.crc32(text) == checksum else {}
    return EntryGroup(path, trailer, {name: Member(*member) for name, member in members.items()})


class GroupWriter:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._size = stream, 0
        self.members: dict[str, Member] = {}

    def copy(self, source: IO[bytes], start: int, size: int) -> int:
        """Append a range of another file. Return its offset in the group."""
        offset = self._size = self._size + self._stream.write(bytes(-self._size % ALIGNMENT))
        source.seek(start)
        while left := offset + size - self._size:
            if not (data := source.read(min(left, _BLOCK))):
                raise EOFError(f"it ends {left:,} bytes early")
            self._size += self._stream.write(data)
        return offset

    def keep(self, name: str, member: Member, group: IO[bytes]) -> None:
        """Take over a member of an earlier group."""
        values_at = self.copy(group, member.values_at, member.contents["data"])
        if (source_at := member.source_at) != NOT_COPIED:
            source_at = self.copy(group, source_at, member.contents["source"][0])
        self.members[name] = member._replace(values_at=values_at, source_at=source_at)

    def finish(self) -> bytes:
        """Write the members, and return the trailer."""
        text = json.dumps(self.members, separators=(",", ":")).encode()
        trailer = _TRAILER.pack(self._size, len(text), zlib.crc32(text), _MAGIC)
        self._stream.write(text + trailer)
        self._stream.flush()
        os.fsync(self._stream.fileno())
        return trailer
