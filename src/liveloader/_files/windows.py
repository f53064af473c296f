"""Flat files of tokens as rows that are windows on them, which takes no copy and no new index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._formats.cells import Name
from .._formats.column_types import Type
from .._formats.readers import format_of
from .._util.messages import whole_number
from .common_schema import Schema
from .entries import ColumnLocation, Entry
from .file import File

FLAT_FORMATS = ("bin", "npy")
_STRIDE = ColumnLocation._fields.index("stride")


class TokenWindows(NamedTuple):
    size: int
    stride: int

    @classmethod
    def of(cls, window: Any, stride: Any, dtype: str | None) -> TokenWindows | None:
        """Check `FileDataset`'s arguments."""
        if window is not None:
            size = whole_number("window", window)
            return cls(size, size if stride is None else whole_number("stride", stride))
        if stride is not None or dtype is not None:
            raise ValueError(
                f"{'stride' if dtype is None else 'dtype'}= is for flat files of tokens, which "
                "need window= too: the number of tokens in a row, such as window=1025."
            )
        return None

    def cut(
        self, files: Sequence[File], schema: Schema, entries: Mapping[int, Entry]
    ) -> tuple[Schema, dict[int, Entry]]:
        """Return the schema and entries of the windows, from those of the single tokens."""
        cut = {}
        for number, entry in entries.items():
            kind = entry.types.get(())
            if kind is None or kind.kind != "number" or kind.shape or len(entry.pieces) > 1:
                found = "columns" if kind is None else f"rows that are {kind}"
                raise ValueError(
                    f"{files[number].path}: window= needs one flat array of numbers, but it has "
                    f"{found}. Leave window= out, or save it flattened."
                )
            if (tokens := entry.pieces[0]) >= self.size:
                places = entry.places.copy()
                rows = (tokens - self.size) // self.stride + 1
                places[:, :, _STRIDE] *= min(self.stride, tokens)
                cut[number] = entry._replace(pieces=[rows], places=places)
        if not cut:
            most = max((entry.pieces[0] for entry in entries.values()), default=0)
            raise ValueError(
                f"window={self.size} is longer than every file, such as {files[0].path}: the "
                f"longest has {most:,} tokens, and a row never spans files. Use a smaller window."
            )
        types: dict[Name, Type] = {(): schema.types[()]._replace(shape=(self.size,))}
        return schema._replace(types=types), cut


def token_type(given: Any) -> str | None:
    """Return `dtype=` as a NumPy type string, with its byte order."""
    if given is None:
        return None
    try:
        dtype = np.dtype(str(given).removeprefix("torch.") if type(given) is torch.dtype else given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise ValueError(f'dtype should be a type of numbers, such as "uint16", but got {given!r}')
    return dtype.str


def check_flat_files(
    files: Sequence[File], format_name: str | None, dtype: str | None, has_windows: bool
) -> None:
    for file in files:
        own = format_name or format_of(file.name)
        if own == "bin" and dtype is None:
            raise ValueError(
                f"{file.path}: a .bin file does not say what type its tokens have. Pass the one "
                'that it was written with, and a row\'s length: dtype="uint16", window=1025, say.'
            )
        if has_windows and own not in FLAT_FORMATS:
            raise ValueError(
                f"{file.path}: window= is for flat .bin and .npy files, and this is {own}. For raw "
                'tokens with another extension, pass format="bin". To join documents into rows of '
                "one length, use PackedDataset."
            )
