"""Reading one row by its address, where there are too many pieces to keep views of them all."""

from __future__ import annotations

import functools
import struct
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import from_numpy

from .._types import Array, Integers
from .._util.addresses import window
from .addresses import all_memory
from .change_check import FileChangeCheck
from .entries import OUTSIDE
from .fields import Field, Layout
from .maps import Maps
from .runs import Runs

_Read: TypeAlias = Callable[[list[int]], Any]
"""A function from the addresses of a row's runs, followed by its piece, to a value."""
_span_at = struct.Struct("=qq").unpack_from


class AddressReader:
    def __init__(
        self,
        fields: Sequence[Field],
        layout: Layout,
        runs: Runs,
        maps: Maps,
        heaps: Mapping[int, Integers],
        files: Integers,
        watch: FileChangeCheck,
    ) -> None:
        """`files` has each piece's file, and `heaps` its slot for each field of variable size."""
        self._maps, self._check = maps, watch.check_file
        self._ends: list[int] = runs.ends.tolist()
        self._files = files.data
        parts, reads, known = [*runs.by_piece], [], dict[bytes, int]()
        for number, field in enumerate(fields):
            run, at = runs.starts.get(number, (0, 0))
            if (slots := heaps.get(number)) is None:
                reads.append(_fixed_reader(field, run, at))
                continue
            if (key := slots.tobytes()) not in known:  # a heap is a run with no origin or stride
                known[key] = len(parts)
                parts.append(slots[:, None] * [1, 0, 0])
            reads.append(_ragged_reader(field, run, at, known[key], slots, maps.sizes))
        self._places = np.stack(parts, 1) if parts else np.empty((len(files), 0, 3), np.int64)
        self._sample = layout.reader(reads)
        self._places[:, :, 1] -= 1  # memory is indexed from address 1

    def read(self, row: int) -> Any:
        """Return the sample at `row`, which must be in range."""
        piece = bisect_right(self._ends, row)
        self._check(self._files[piece])
        mapped, addresses = self._maps.mapped, []
        for slot, origin, stride in self._places[piece].tolist():
            if not (base := mapped.addresses.item(slot)):
                slots, origins, strides = self._places[piece].T
                mapped, bases = self._maps.holding(slots)
                return self._sample([*(bases + origins + row * strides).tolist(), piece])
            addresses.append(base + origin + row * stride)
        addresses.append(piece)
        return self._sample(addresses)


def _fixed_reader(field: Field, run: int, at: int) -> _Read:
    stored, shape, array_type = field.stored.array_type(), field.shape, field.array_type
    if field.holder != "tensor":
        values = np.asarray(window(1, 1 << 49, stored.str))
        value = values.item if field.holder == "python" else values.__getitem__
        return lambda runs: value(runs[run] + at)
    dtype = field.dtype
    assert dtype is not None
    if 0 in shape:
        return lambda runs: from_numpy(np.empty(shape, array_type)).view(dtype)
    new_array: Callable[..., Array] = np.ndarray
    view = functools.partial(new_array, shape, stored, all_memory())
    if field.stored.dtype == "bfloat16":
        return lambda runs: from_numpy(view(runs[run] + at).copy()).view(dtype)
    return lambda runs: from_numpy(view(runs[run] + at).astype(array_type))


def _ragged_reader(
    field: Field, run: int, at: int, heap: int, slots: Integers, sizes: Integers
) -> _Read:
    memory, decode, slot_of, size_of = all_memory(), field.decoder(), slots.data, sizes.data

    def read(runs: list[int]) -> Any:
        start, stop = _span_at(memory, runs[run] + at)
        if start < 0:
            return None
        if not start <= stop <= size_of[slot_of[runs[-1]]]:
            raise ValueError(OUTSIDE)
        return decode(memory[runs[heap] + start : runs[heap] + stop])

    return read
