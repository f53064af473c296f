"""The documents that are packed: their lengths, and their tokens by slices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._tree.identify import Unrecognised
from .._tree.sequences import TOKENS, sequence_column
from .._tree.slices import SequenceColumn
from .._types import Array, Integers
from .._util.arrays import numbers_of
from .._util.messages import add_note, name_key


def documents_of(dataset: Any, field: Any) -> SequenceColumn | SampleDocuments:
    """Return the stored column of tokens if there is one, or else a reader of samples."""
    try:
        column = sequence_column(dataset, field)
    except Unrecognised as reason:
        return SampleDocuments(dataset, field, str(reason))
    except ValueError as error:
        add_note(error, "PackedDataset takes token ids, in the column that field= names.")
        raise
    if column.item_shape or column.dtype.is_floating_point or column.array_type.kind not in "iu":
        shape = f" in items of shape {column.item_shape}" * bool(column.item_shape)
        raise TypeError(
            f"PackedDataset takes flat sequences of integers, but the column {column.name!r} holds "
            f"{column.dtype}{shape}. Name the column of token ids with field=."
        )
    return column


class SampleDocuments:
    """The documents of any dataset, which are read whole through its `__getitem__`."""

    def __init__(self, dataset: Any, field: Any, reason: str) -> None:
        self._dataset, self.reason = dataset, reason
        """Why the tokens cannot be copied from where they are stored."""
        self.name = _field_in(dataset[0]) if field is None and len(dataset) else field
        self._lengths = np.fromiter(map(len, map(self._read, range(len(dataset)))), np.int64)

    def lengths(self) -> Integers:
        return self._lengths

    def gather(
        self, rows: Integers, starts: Integers, counts: Integers, places: Integers, out: Array
    ) -> None:
        flat = out.reshape(-1)
        for row, start, count, place in np.stack([rows, starts, counts, places], 1).tolist():
            if len(tokens := self._read(row)) != self._lengths[row]:
                raise ValueError(
                    f"Document {row} now has {len(tokens)} tokens, and had {self._lengths[row]} "
                    "when the PackedDataset was made. Keep lengths fixed, or make a new one."
                )
            flat[place : place + count] = tokens[start : start + count]

    def _read(self, row: int) -> Array:
        try:
            value = self._dataset[row]
        except Exception as error:
            add_note(error, f"Raised while PackedDataset read document {row}.")
            raise
        for key in () if self.name is None else _path(self.name):
            try:
                value = value[key]
            except (LookupError, TypeError):
                keys = f" It has {name_key(list(value))}." if isinstance(value, Mapping) else ""
                raise ValueError(f"Document {row} has no field={self.name!r}.{keys}") from None
        if (tokens := _as_tokens(() if value is None else value)) is None:
            raise TypeError(
                f"Document {row} should be a flat sequence of integers, but is {name_key(value)}. "
                "Tokenise it first, or name the sample's tokens with field=."
            )
        return tokens


def _path(field: Any) -> tuple[Any, ...]:
    return field if isinstance(field, tuple) else (field,)


def _as_tokens(value: Any) -> Array | None:
    try:
        tokens = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else numbers_of(value)
    except (TypeError, ValueError):
        return None
    return tokens if tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not len(tokens)) else None


def _field_in(sample: Any) -> Any:
    """Return the key or position of the tokens in samples like this, or None if they are all."""
    if isinstance(sample, Mapping):
        if TOKENS in sample:
            return TOKENS
        values = dict(sample)
    elif isinstance(sample, tuple) and _as_tokens(sample) is None:
        values = dict(enumerate(sample))
    else:
        return None
    found = [key for key, value in values.items() if _as_tokens(value) is not None]
    if len(found) != 1:
        raise ValueError(
            f"{'Several' if found else 'None'} of the fields {name_key(list(values))} hold a flat "
            "sequence of integers. Tokenise the documents, and name the tokens with field=."
        )
    return found[0]
