"""The fetcher that gathers and pads stored sequences at once, in place of `PadCollate`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._collation.padding import PadCollate
from .._collation.sequences import FieldPath, is_value
from .._transforms.value_specs import ValueKind
from .._tree import slices
from .._tree.identify import Unrecognised
from .._tree.slices import ADDRESS, CODE, LENGTH, array_type_of, code_of, copy_slices
from .._types import Array, FetchResult, Integers, Task
from .._util.addresses import address_of
from .._util.arrays import as_array, as_tensor
from .buffers import BufferPool
from .fused import FusedFetcher, collated
from .per_sample import SampleFetcher
from .sources.base import Draws, Source


class _Padded(NamedTuple):
    """One padded tensor of each batch."""

    table: int
    """The number of its field among those that are sequences."""
    path: FieldPath
    dtype: torch.dtype
    item_shape: tuple[int, ...]
    padding: Array
    """An array of the one number to pad with."""
    is_mask: bool = False


class PaddingFetcher(FusedFetcher):
    """A fused fetcher for a source that locates sequences. Their tables take edits as arrays do.

    Raises `Unrecognised` if only `PadCollate` itself can collate the samples, or say what is wrong.
    """

    def __init__(
        self,
        source: Source,
        fields: Sequence[Any] | None,
        buffers: BufferPool,
        by_sample: SampleFetcher,
        collate: PadCollate,
    ) -> None:
        super().__init__(source, fields, buffers, by_sample, has_steps=False)
        self._collate, self._is_left = collate, collate.side == "left"
        self._located: list[int] = []
        self._padded: list[_Padded] = []
        try:
            masked = self._plan()
        except ValueError as error:
            raise Unrecognised(str(error)) from None
        if not self._located:
            raise Unrecognised("it has no column of sequences")
        if masked is not None:
            table = [each.path for each in self._padded].index(masked)
            self._padded.append(
                _Padded(table, masked, torch.int64, (), np.zeros(1, np.int64), True)
            )
        self._bits = [
            int(each.padding.view(f"i{min(8, each.padding.itemsize)}")[0]) for each in self._padded
        ]

    def _plan(self) -> FieldPath | None:
        """Note how each field is padded, and return the one whose mask is added."""
        paths = []
        for number, path in zip(self._wanted, _paths(self._layout), strict=True):
            spec = self._source.specs[number]
            if spec.kind is not ValueKind.SLICES:
                if spec.shape or not spec.stacks():
                    raise Unrecognised(
                        "one of its fields is neither a stored sequence nor a scalar"
                    )
                continue
            assert spec.dtype is not None
            value = self._collate._value(path, spec.dtype)
            paths += [] if value is None else [path]
            padding = as_array(torch.full((1,), value or 0, dtype=spec.dtype, device="cpu")).copy()
            self._padded.append(
                _Padded(len(self._located), path, spec.dtype, spec.item_shape, padding)
            )
            self._located.append(number)
        return self._collate._masked_field(self._layout, paths)

    def _replace(
        self, number: int, values: Array, slots: Integers, out: Array, rows: Integers, draws: Draws
    ) -> None:
        spec = self._source.specs[number]
        if spec.kind is not ValueKind.SLICES:
            return super()._replace(number, values, slots, out, rows, draws)
        assert spec.dtype is not None and draws.held is not None
        wanted = array_type_of(spec.dtype)
        for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
            value = values[slot]
            is_array = isinstance(value, np.ndarray) and value.ndim > 0
            if not is_array or (value.dtype, value.shape[1:]) != (wanted, spec.item_shape):
                raise Unrecognised("a replacement has another shape or type than the batch")
            draws.held.append(value := np.ascontiguousarray(value))
            out[row, [ADDRESS, LENGTH, CODE]] = value.ctypes.data, len(value), code_of(wanted)
        return None

    def _result(self, outs: list[Any], rows: slice, task: Task) -> FetchResult:
        tables = np.array([outs[number][rows] for number in self._located])
        lengths = tables[:, :, LENGTH]
        lowest, longest = lengths.min(axis=1).tolist(), lengths.max(axis=1).tolist()
        try:
            widths = [
                self._collate._width(path, lowest[table], longest[table], task.pad_lengths)
                for table, path, *_ in self._padded
            ]
        except ValueError:
            return self._fall_back(task)
        if not all(longest):  # the type of empty lists is the dataset's affair
            return self._fall_back(task)
        arrays = self._pad(tables, widths)
        self._row_bytes = sum(array.nbytes for array in arrays) // tables.shape[1]
        tensors = [as_tensor(a, each.dtype) for a, each in zip(arrays, self._padded, strict=True)]
        padded, specs = dict(zip(self._located, tensors, strict=False)), self._source.specs
        values = (padded[n] if n in padded else specs[n].batch(outs[n][rows]) for n in self._wanted)
        batch = collated(self._layout, values)
        if self._padded[-1].is_mask:
            batch[self._collate.mask] = tensors[-1]
        return FetchResult(batch, len(task.keys))

    def _pad(self, tables: Array, widths: Sequence[int]) -> list[Array]:
        arrays, jobs = [], []
        for each, bits, width in zip(self._padded, self._bits, widths, strict=True):
            array_type, numbers = each.padding.dtype, math.prod(each.item_shape)
            # Sizes are powers of two, so that the pool has few of them.
            size = tables.shape[1] * width * numbers
            memory = self._buffers.empty((1 << (size - 1).bit_length(),), array_type)
            arrays.append(memory[:size].reshape(-1, width, *each.item_shape))
            address, code = address_of(memory, size * array_type.itemsize), code_of(array_type)
            jobs.append((each.table, address, code, width, numbers, bits, each.is_mask))
        kernels = slices.kernels if all(array.itemsize <= 8 for array in arrays) else None
        if not (kernels and kernels.pad(tables, np.array(jobs, np.int64), self._is_left)):
            for each, array in zip(self._padded, arrays, strict=True):
                self._pad_in_numpy(each, tables[each.table], array)
        return arrays

    def _pad_in_numpy(self, field: _Padded, table: Array, out: Array) -> None:
        lengths, width = table[:, LENGTH], out.shape[1]
        if field.is_mask:
            out[:] = is_value(lengths, width, self._is_left)
            return
        out[:] = field.padding[0]
        places = np.arange(len(table)) * width + (width - lengths if self._is_left else 0)
        copy_slices(table, places, out, math.prod(field.item_shape))


def _paths(layout: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    if layout is None:
        yield path
        return
    for key, part in layout.items() if isinstance(layout, dict) else enumerate(layout):
        yield from _paths(part, (*path, key))
