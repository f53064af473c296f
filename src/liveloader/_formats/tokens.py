"""The reader of .bin files, which hold raw numbers of a type that the user gives."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import numpy as np

from .._types import Array
from .cells import Chunk
from .numpy_files import Rows, chunks_of
from .source import Malformed, SourceFile

_OTHER_FORMATS = {
    b"\x93NUMPY": 'a .npy file. Pass format="npy".',
    b"PK\x03\x04\x00\x00\x08\x08": 'an archive, as torch.save writes. Pass format="pt".',
}
_HEADER, _HEADER_SIZE = struct.Struct("<iii"), 1024
"""The header of llm.c's files: a magic number, a version and the count."""
_MAGICS = (20240520, 20240801)
_REMEDY = "Pass the dtype= that it was written with, or if it is truncated, write it again."


def read_bin(source: SourceFile) -> Iterator[Chunk]:
    dtype, start = np.dtype(source.parsing.dtype), source.memory[:8].tobytes()
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise Malformed(f"it holds no raw tokens, but is {what}")
    data = _without_header(source.memory, dtype)
    if len(data) % dtype.itemsize:
        raise Malformed(
            f"its {len(data):,} bytes are not a whole number of {dtype.name} tokens, which take "
            f"{dtype.itemsize} each. {_REMEDY}"
        )
    return chunks_of({(): Rows.of(data.view(dtype))}, source)


def _without_header(memory: Array, dtype: np.dtype[np.generic]) -> Array:
    if len(memory) < _HEADER_SIZE:
        return memory
    magic, _, count = _HEADER.unpack_from(memory.data)
    if magic not in _MAGICS:
        return memory
    if (found := len(memory) - _HEADER_SIZE) != count * dtype.itemsize:
        raise Malformed(
            f"its header counts {count:,} tokens, but the {found:,} bytes after it hold "
            f"{found // dtype.itemsize:,} of {dtype.name}. {_REMEDY}"
        )
    return memory[_HEADER_SIZE:]
