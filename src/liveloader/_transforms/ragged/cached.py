"""The cache's entries for decoded images: an image's planes, and then their shape."""

from __future__ import annotations

import struct

import numpy as np

from ..._kernels import codes
from ..._types import Array
from .batch import RaggedImageBatch
from .scratch import ScratchMemory

LAYOUT = "planes"
"""A part of the entries' key, which sets them apart from those of releases with another layout."""
_SHAPE = struct.Struct("<3I4x")


def entry_of(planes: Array, memory: ScratchMemory) -> Array:
    entry = memory.take(planes.size + _SHAPE.size)
    entry[: planes.size] = planes.reshape(-1)
    _SHAPE.pack_into(entry.data, planes.size, *planes.shape)
    return entry


def images_of(entries: list[Array], memory: ScratchMemory) -> RaggedImageBatch:
    """Return a batch that reads entries where they lie. Each must have slack after it."""
    rows = []
    for entry in entries:
        channels, height, width = _SHAPE.unpack_from(entry, -_SHAPE.size)  # type: ignore[arg-type]
        if channels * height * width + _SHAPE.size != len(entry):
            raise ValueError("A cached image does not have its stated size. Delete the cache.")
        rows.append((entry.ctypes.data, height, width, channels, width, 1, height * width))
    table = np.zeros((len(rows), codes.COLUMNS), np.int64)
    table[:, : codes.PLACE], table[:, codes.PLACE] = rows, codes.WITH_SLACK
    return RaggedImageBatch(table, memory, entries)
