"""Telling the sequences in samples from their other values, and padding one field of them."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._types import Array
from .._util.messages import name_key

FieldPath: TypeAlias = tuple[Any, ...]
"""The keys or positions that lead to a value in a sample."""
_ARRAYS = (Tensor, np.ndarray)
_NUMBERS = (numbers.Number, np.bool_)
_WITHIN_INT64 = {torch.int8, torch.int16, torch.int32, torch.int64}
_WITHIN_INT64 |= {torch.uint8, torch.uint16, torch.uint32}


def name_field(path: FieldPath) -> str:
    if not path:
        return "the samples"
    return f"the field {path[0]!r}" + "".join(f"[{key!r}]" for key in path[1:])


def is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, _ARRAYS) and value.ndim > 0)


def has_fields(value: Any, *, is_sample: bool) -> bool:
    """Return whether a value is a container. A list is one only as a sample such as `[x, y]`."""
    if not (is_sample and isinstance(value, list)):
        return isinstance(value, Mapping | tuple)
    if all(isinstance(item, list) for item in value):
        return False
    return any(is_sequence(item) or isinstance(item, Mapping | tuple) for item in value)


def _holds_numbers(value: Any) -> bool:
    """Return whether a sequence may hold numbers, by its first item."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufcO"
    return isinstance(value, (list, tuple, Tensor, *_NUMBERS)) or value is None


class SequenceBatch:
    """One field of a batch: tensors, or else arrays, which differ in their first dimension."""

    def __init__(self, rows: Sequence[Any], are_lists: bool, path: FieldPath) -> None:
        self._rows, self._lengths = rows, [row.shape[0] for row in rows]
        # An empty list has no type or shape of its own.
        full = [row for row, length in zip(rows, self._lengths, strict=True) if length] or rows
        if len(shapes := {tuple(row.shape[1:]) for row in full}) > 1:
            first = tuple(full[0].shape)
            second = next(tuple(row.shape) for row in full if row.shape[1:] != first[1:])
            raise ValueError(
                f"PadCollate pads the first dimension, but found the shapes {first} and {second} "
                f"in {name_field(path)}. Put the dimension that varies first."
            )
        (self._item_shape,), dtypes = shapes, {row.dtype for row in full}
        self._device = full[0].device if isinstance(full[0], Tensor) else None
        if self._device is not None:
            self.dtype: torch.dtype = functools.reduce(_promoted, dtypes)
            return
        common = np.result_type(*dtypes)
        if are_lists and common == np.float64:
            common = np.dtype(np.float32 if any(self._lengths) else np.int64)
        self.dtype = getattr(torch, common.name)

    @classmethod
    def of(cls, values: Sequence[Any], path: FieldPath) -> SequenceBatch | None:
        """Return the batch of these sequences, or None if they hold no numbers, as words do."""
        for row, value in enumerate(values):
            if not is_sequence(value):
                raise ValueError(
                    f"PadCollate needs a sequence in every row of {name_field(path)}, but row "
                    f"{row} of the batch is {name_key(value)}. An empty one is fine."
                )
        if not all(map(_holds_numbers, values)):
            return None
        rows = [v if isinstance(v, Tensor) else _as_array(v, n, path) for n, v in enumerate(values)]
        if any(isinstance(row, Tensor) for row in rows):
            rows = [row if isinstance(row, Tensor) else torch.tensor(row) for row in rows]
        return cls(rows, all(isinstance(value, list) for value in values), path)

    def extremes(self) -> tuple[int, int]:
        return min(self._lengths), max(self._lengths)

    def padded(self, width: int, value: float, is_left: bool) -> Tensor:
        shape = (len(self._rows), width, *self._item_shape)
        batch = torch.full(shape, value, dtype=self.dtype, device=self._device or "cpu")
        out: Any = batch.numpy() if self._device is None else batch
        for number, (row, length) in enumerate(zip(self._rows, self._lengths, strict=True)):
            if length:
                out[number, slice(width - length, None) if is_left else slice(length)] = row
        return batch

    def mask(self, width: int, is_left: bool) -> Tensor:
        mask = torch.from_numpy(is_value(np.array(self._lengths), width, is_left))
        return mask.to(self._device, torch.int64)


def _promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """Return a type that holds both. torch finds none for uint16 or uint32 and another integer."""
    try:
        return torch.promote_types(first, second)
    except RuntimeError:
        if not {first, second} <= _WITHIN_INT64:
            raise
        return torch.int64


def is_value(lengths: Array, width: int, is_left: bool) -> Array:
    """Return for each row and column of a padded batch whether it holds a value."""
    places = np.arange(width)
    found: Array = (places[::-1] if is_left else places) < lengths[:, None]
    return found


def _as_array(value: Any, row: int, path: FieldPath) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        array = None
    if array is None or array.dtype.kind not in "biufc":
        raise ValueError(
            f"PadCollate needs numbers, or lists of them that are equally long, in "
            f"{name_field(path)}, but row {row} of the batch is {name_key(value)}."
        )
    return array


def explain_unequal_lengths(error: Exception, samples: Any) -> None:
    """Add the field and the remedy to the error of torch's collation, if lengths caused it."""
    is_plain = isinstance(error, RuntimeError) and len(error.args) == 1
    if is_plain and isinstance(samples, list) and samples:
        for path, lowest, longest in _unequal_lengths(samples, ()):
            error.args = (
                f"{str(error).rstrip('.')}. The lengths of {name_field(path)} differ, from "
                f"{lowest} to {longest}. To pad them, pass collate_fn=liveloader.PadCollate().",
            )
            return


def _unequal_lengths(values: list[Any], path: FieldPath) -> Iterator[tuple[FieldPath, int, int]]:
    if has_fields(first := values[0], is_sample=not path):
        if all(type(value) is type(first) and len(value) == len(first) for value in values):
            for key in first if isinstance(first, Mapping) else range(len(first)):
                if not isinstance(first, Mapping) or all(key in value for value in values):
                    yield from _unequal_lengths([value[key] for value in values], (*path, key))
    elif all(map(is_sequence, values)):
        lengths = set(map(len, values))
        items = {tuple(getattr(value, "shape", ())[1:]) for value in values if len(value)}
        if len(lengths) > 1 and len(items) == 1:
            yield path, min(lengths), max(lengths)
