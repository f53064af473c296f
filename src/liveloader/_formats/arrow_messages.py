"""The sizes that an Arrow IPC file's compressed buffers declare.

pyarrow allocates whatever they declare and does not tell beforehand, so this reads them from the
messages' FlatBuffers. The numbers of fields are those of Message.fbs and File.fbs.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

FILE_MAGIC = b"ARROW1"
_LONG, _BUFFER, _BLOCK = struct.Struct("<q"), struct.Struct("<qq"), struct.Struct("<qi4xq")
_MESSAGE_HEADER, _DICTIONARY_DATA, _BUFFERS, _COMPRESSION = 2, 1, 2, 3
_DICTIONARIES, _RECORD_BATCHES = 2, 3


class _FlatTable(NamedTuple):
    data: memoryview
    start: int

    @classmethod
    def root(cls, buffer: Any) -> _FlatTable:
        data = memoryview(buffer)
        return cls(data, struct.unpack_from("<I", data)[0])

    def child(self, field: int) -> _FlatTable | None:
        """Return the table or vector that a field points to, or None if it is absent."""
        fields = self.start - struct.unpack_from("<i", self.data, self.start)[0]
        if 4 + 2 * field >= struct.unpack_from("<H", self.data, fields)[0]:
            return None
        if not (offset := struct.unpack_from("<H", self.data, fields + 4 + 2 * field)[0]):
            return None
        place = self.start + offset
        return _FlatTable(self.data, place + struct.unpack_from("<I", self.data, place)[0])

    def structs(self, field: int, layout: struct.Struct) -> list[tuple[int, ...]]:
        if (vector := self.child(field)) is None:
            return []
        size = layout.size * struct.unpack_from("<I", self.data, vector.start)[0]
        return list(layout.iter_unpack(self.data[vector.start + 4 :][:size]))


def largest_allocation(file: Any) -> int:
    """Return the decompressed bytes of all dictionaries and of the largest record batch."""
    dictionaries = largest = 0
    for message in _messages(file):
        header = _FlatTable.root(message.metadata).child(_MESSAGE_HEADER)
        if header and message.type == "dictionary":
            dictionaries += _decompressed(header.child(_DICTIONARY_DATA), message)
        elif message.type == "record batch":
            largest = max(largest, _decompressed(header, message))
    return dictionaries + largest


def _messages(file: Any) -> Iterator[Any]:
    if file[: len(FILE_MAGIC)].to_pybytes() != FILE_MAGIC:
        yield from pa.ipc.MessageReader.open_stream(file)
        return
    end = len(file) - len(FILE_MAGIC) - 4
    footer = _FlatTable.root(file[end - struct.unpack_from("<i", file, end)[0] : end])
    for field in (_DICTIONARIES, _RECORD_BATCHES):
        for offset, _, _ in footer.structs(field, _BLOCK):
            yield pa.ipc.read_message(file[offset:])


def _decompressed(batch: _FlatTable | None, message: Any) -> int:
    if batch is None or batch.child(_COMPRESSION) is None:
        return 0
    body, buffers = message.body, batch.structs(_BUFFERS, _BUFFER)
    return sum(max(0, _LONG.unpack_from(body, offset)[0]) for offset, size in buffers if size)
