"""Columns of sequences, whose rows are found by address and then copied in one call.

A table of slices has a row for each: its address, its length in items, and the code of its stored
type. So the slices of any files and datasets go into one table, whatever their types.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from .._kernels.loading import load
from .._types import Array, Integers
from .._util.addresses import address_of, window
from .._util.arrays import as_array

ADDRESS, LENGTH, CODE = range(3)
_SIZES = 32
_SCANNED_ROWS = 1 << 16
kernels: Any = None
"""The module with the kernels, once they are loaded."""


def load_kernels() -> None:
    """Load the kernels, which spare a call for each slice but take a second to load."""
    global kernels

    def first_use(module: ModuleType) -> None:
        module.copy(empty_table(0), np.zeros(0, np.int64), 0, 0, 0)
        module.pad(empty_table(0)[None], np.zeros((0, 7), np.int64), False)

    kernels = kernels or load("sequences.copying", first_use)


def code_of(dtype: np.dtype[Any]) -> int:
    return ord(dtype.kind) * _SIZES + dtype.itemsize


@functools.cache
def array_type_of(dtype: torch.dtype) -> np.dtype[Any]:
    return as_array(torch.empty(1, dtype=dtype, device="cpu")).dtype


def empty_table(rows: int) -> Array:
    return np.empty((rows, 3), np.int64)


class Slices(NamedTuple):
    table: Array
    held: Any
    """The owners of the memory, which must be referenced for as long as `table` is used."""


def copy_slices(table: Array, places: Integers, out: Array, numbers: int = 1) -> None:
    """Copy slices, whose items have `numbers` numbers, to the items `places` of contiguous `out`.

    The values are cast to the type of `out`.
    """
    if not len(table):
        return
    places = np.array(places, np.int64)
    room = out.size // numbers - places - table[:, LENGTH]
    if not out.flags.c_contiguous or (places | room | table[:, LENGTH]).min() < 0:
        raise ValueError("The slices do not fit into a contiguous array")
    if kernels and out.size:
        first, code = address_of(out, out.nbytes), code_of(out.dtype)
        if kernels.copy(np.ascontiguousarray(table), places, first, code, numbers):
            return
    flat, memory = out.reshape(-1), _all_memory()
    for (address, length, code), place in zip(table.tolist(), places.tolist(), strict=True):
        if length:
            values = np.frombuffer(memory, _type_of(code), length * numbers, address - 1)
            flat[place * numbers : (place + length) * numbers] = values


@functools.cache
def _type_of(code: int) -> np.dtype[Any]:
    return np.dtype(f"{chr(code // _SIZES)}{code % _SIZES}")


@functools.cache
def _all_memory() -> memoryview:
    """Return the bytes from address 1 on. Unlike an array, a debugger cannot print them."""
    return np.asarray(window(1, 1 << 49, "|u1")).data


class SequenceColumn(ABC):
    """One field of all samples of a dataset, in each of which it is a sequence of numbers."""

    def __init__(
        self, name: Any, rows: int, dtype: torch.dtype, item_shape: tuple[int, ...]
    ) -> None:
        self.name = name
        """The field's key, a tuple of keys in nested dicts, or None if it is the whole sample."""
        self._length, self.item_shape = rows, item_shape
        self.dtype, self.array_type = dtype, array_type_of(dtype)
        """The type of a tensor of these values, and of an array that holds them."""

    def __len__(self) -> int:
        return self._length

    @abstractmethod
    def _locate(self, rows: Integers) -> Slices:
        """Return the slices of `rows`, a writable contiguous array of int64 that are in range."""

    def locate(self, rows: Any) -> Slices:
        """Return where whole rows lie, without reading their values."""
        rows = np.array(rows, np.int64)
        if not len(rows):
            return Slices(empty_table(0), None)
        lowest, highest = rows.min(), rows.max()
        if not -self._length <= lowest <= highest < self._length:
            wrong = highest if highest >= self._length else lowest
            raise IndexError(f"Index {wrong} is out of range for {self._length} rows")
        return self._locate(rows % self._length if lowest < 0 else rows)

    def lengths(self) -> Integers:
        """Return the length of every row."""
        lengths = np.empty(len(self), np.int64)
        for start in range(0, len(self), _SCANNED_ROWS):
            rows = np.arange(start, min(start + _SCANNED_ROWS, len(self)))
            lengths[start : start + len(rows)] = self.locate(rows).table[:, LENGTH]
        return lengths

    def gather(
        self, rows: Integers, starts: Integers, counts: Integers, places: Integers, out: Array
    ) -> None:
        """Copy `counts[i]` items from `starts[i]` of each row to `places[i]` of the flat `out`.

        `out` is contiguous and of any type and shape, and `places` counts items.
        """
        table, _held = self.locate(rows)
        if (starts | counts | (table[:, LENGTH] - starts - counts)).min(initial=0) < 0:
            raise IndexError(
                f"A row of {self.name!r} is shorter than the slice that is asked of it"
            )
        numbers = math.prod(self.item_shape)
        table[:, ADDRESS] += starts * numbers * (table[:, CODE] % _SIZES)
        table[:, LENGTH] = counts
        copy_slices(table, places, out, numbers)
