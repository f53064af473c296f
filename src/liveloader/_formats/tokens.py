"""The reader of .bin files, which hold raw numbers of a type that the user gives."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import numpy as np

from .cells import Chunk
from .outlines import Outline, ReadRange
from .source import Malformed, SourceFile
from .stored_arrays import StoredArray, outline_arrays, stored_chunks

_OTHER_FORMATS = {
    b"\x93NUMPY": 'a .npy file. Pass format="npy".',
    b"PK\x03\x04\x00\x00\x08\x08": 'an archive, as torch.save writes. Pass format="pt".',
}
_HEADER, _HEADER_SIZE = struct.Struct("<iii"), 1024
"""The header of llm.c's files: a magic number, a version and the count."""
_MAGICS = (20240520, 20240801)
_REMEDY = "Pass the dtype= that it was written with, or if it is truncated, write it again."


def read_bin(source: SourceFile) -> Iterator[Chunk]:
    tokens = _tokens(source.memory[: _HEADER.size].tobytes(), len(source.memory), source)
    return stored_chunks({(): tokens}, source)


def outline_bin(read: ReadRange, size: int, source: SourceFile) -> Outline | None:
    tokens = _tokens(read(0, min(size, _HEADER.size)), size, source)
    return outline_arrays({(): tokens}, size, source)


def _tokens(head: bytes, size: int, source: SourceFile) -> StoredArray:
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise Malformed(f"it holds no raw tokens, but is {what}")
    dtype = np.dtype(source.parsing.dtype)
    start = _header_size(head, size, dtype)
    if (size - start) % dtype.itemsize:
        raise Malformed(
            f"its {size - start:,} bytes are not a whole number of {dtype.name} tokens, which take "
            f"{dtype.itemsize} each. {_REMEDY}"
        )
    return StoredArray(start, ((size - start) // dtype.itemsize,), dtype)


def _header_size(head: bytes, size: int, dtype: np.dtype[np.generic]) -> int:
    if size < _HEADER_SIZE:
        return 0
    magic, _, count = _HEADER.unpack(head)
    if magic not in _MAGICS:
        return 0
    if (found := size - _HEADER_SIZE) != count * dtype.itemsize:
        raise Malformed(
            f"its header counts {count:,} tokens, but the {found:,} bytes after it hold "
            f"{found // dtype.itemsize:,} of {dtype.name}. {_REMEDY}"
        )
    return _HEADER_SIZE
