"""The reader of .safetensors files, whose tensors have one length."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from .cells import Chunk, Name
from .column_types import BFLOAT16, check_columns
from .outlines import Outline, ReadRange
from .source import Malformed, SourceFile
from .stored_arrays import HEAD_BYTES, StoredArray, outline_arrays, stored_chunks

_LENGTH = 8
_MAX_HEADER = 100_000_000
"""The format's own limit."""
_DTYPES = {
    "BOOL": "?",
    "BF16": "<i2",
    "C64": "<c8",
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}


def read_safetensors(source: SourceFile) -> Iterator[Chunk]:
    import safetensors

    # The library checks the header, but does not tell where a tensor lies.
    with safetensors.safe_open(source.path, "numpy"):
        start = _data_start(source.memory[:_LENGTH].tobytes())
    header = json.loads(source.memory[_LENGTH:start].tobytes())
    return stored_chunks(_tensors(header, start, source), source)


def outline_safetensors(read: ReadRange, size: int, source: SourceFile) -> Outline | None:
    """Outline a file. Only a whole one can be checked by the library, which gets doubtful ones."""
    head = read(0, min(size, HEAD_BYTES))
    if (start := _data_start(head)) > min(size, _MAX_HEADER):
        return None
    if len(head) < start:
        head += read(len(head), start)
    header = json.loads(head[_LENGTH:start])
    tensors, end = _tensors(header, start, source), start
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].size())):
        if tensor.offset < end or min(tensor.shape, default=0) < 0:
            return None
        if (end := tensor.offset + tensor.size()) != start + header[name[0]]["data_offsets"][1]:
            return None
    return outline_arrays(tensors, size, source)


def _data_start(head: bytes) -> int:
    return _LENGTH + int.from_bytes(head[:_LENGTH], "little")


def _tensors(header: dict[str, Any], start: int, source: SourceFile) -> dict[Name, StoredArray]:
    names = source.select(sorted(header.keys() - {"__metadata__"}))
    check_columns(len(names))
    tensors: dict[Name, StoredArray] = {}
    for name in names:
        kind, shape, (offset, _) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        if kind not in _DTYPES:
            raise Malformed(
                f"its tensor {name!r} holds {kind}, for which NumPy has no type. Save it as "
                "bfloat16 or wider, or leave it out of columns=."
            )
        dtype, dtype_name = np.dtype(_DTYPES[kind]), BFLOAT16 if kind == "BF16" else None
        tensors[name,] = StoredArray(start + offset, tuple(shape), dtype, dtype_name)
    return tensors
