"""Gathering the fixed-size fields of rows from mapped files, by runs of adjacent bytes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._kernels.loading import load
from .._types import Array, Integers
from .._util.addresses import address_of, read_at
from .maps import Mapped, Maps

_MAX_RUN = 4096
_MAX_BISECTED = 8192
"""The most pieces that are searched by bisection, whose steps then miss the CPU's cache."""
_ONE_PIECE = np.zeros(1, np.int64), np.array([[0], [-1], [1]], np.int64), np.ones(1, np.int64)
"""The ends, run and mappings under which the kernel takes a row's number for its address."""
_Wanted: TypeAlias = Sequence[tuple[int, int, Array]]
"""The start and size of fields within a run, with the arrays that they are copied to."""
_kernel: Any = None


def load_kernel() -> None:
    """Load the gather kernel, which is a few times as fast as NumPy but takes a second to load."""
    global _kernel

    def first_use(module: ModuleType) -> None:
        flat, square = np.zeros(1, np.int64), np.zeros((3, 3), np.int64)
        module.gather(flat, flat, square, flat, square, flat.copy())

    _kernel = _kernel or load("rows", first_use).gather


class _ByteRun(NamedTuple):
    """A group of fields that are adjacent in every piece, and so are read together."""

    places: Array
    """Each piece's slot, origin and stride. Row `r` of the dataset is at `origin + r * stride`."""
    fields: list[tuple[int, int, int]]
    """Each field's number, and its start and size within the run."""


class Runs:
    def __init__(self, places: Array, sizes: Sequence[int], counts: Integers, maps: Maps) -> None:
        """Group fields into runs. `places` has a slot, offset and stride by field and piece."""
        self.ends, self._maps = np.cumsum(counts), maps
        self._runs: list[_ByteRun] = []
        neighbours: dict[bytes, list[int]] = {}
        for number in np.flatnonzero(sizes).tolist():
            moved = places[number] - [0, places[number, 0, 1], 0]
            neighbours.setdefault(moved.tobytes(), []).append(number)
        for numbers in neighbours.values():
            first = end = -1
            for number in sorted(numbers, key=lambda number: places[number, 0, 1]):
                slots, offsets, strides = places[number].T
                start, size = int(offsets[0]), sizes[number]
                if start != end or start + size - first > _MAX_RUN:
                    origins, first = offsets - (self.ends - counts) * strides, start
                    self._runs.append(_ByteRun(np.array([slots, origins, strides], np.int64), []))
                self._runs[-1].fields.append((number, start - first, size))
                end = start + size

    def pieces_of(self, rows: Integers) -> Integers:
        if len(self.ends) <= _MAX_BISECTED:
            return self.ends.searchsorted(rows, "right")
        shift, firsts = self._first_pieces
        pieces: Integers = firsts[rows >> shift].astype(np.int64)
        pieces += self.ends[pieces] <= rows
        if (is_later := self.ends[pieces] <= rows).any():
            pieces[is_later] = self.ends.searchsorted(rows[is_later], "right")
        return pieces

    @functools.cached_property
    def _first_pieces(self) -> tuple[int, Array]:
        """A shift, and the first piece of each `1 << shift` rows, which is at most a mean piece."""
        shift = (int(self.ends[-1]) // len(self.ends)).bit_length() - 1
        starts = np.arange(0, self.ends[-1], 1 << shift)
        return shift, self.ends.searchsorted(starts, "right").astype(np.int32)

    @functools.cached_property
    def by_piece(self) -> list[Array]:
        """Each run's places with a piece's three numbers side by side, in one cache line."""
        return [np.ascontiguousarray(run.places.T) for run in self._runs]

    @functools.cached_property
    def starts(self) -> dict[int, tuple[int, int]]:
        """The run of each field that has any bytes, and the field's start within it."""
        runs = enumerate(self._runs)
        return {n: (run, at) for run, (_, fields) in runs for n, at, _ in fields}

    def locate(self, number: int, rows: Integers, pieces: Integers) -> tuple[Mapped, Integers]:
        """Return a field's address in each row, after the object that keeps them mapped."""
        run, at = self.starts[number]
        mapped, addresses = self._addresses(run, rows, pieces)
        return mapped, addresses + at

    def place_of(self, number: int, piece: int, row: int) -> tuple[int, int, int]:
        """Return the slot that holds a field of a piece, its offset at `row`, and its stride."""
        run, at = self.starts[number]
        slot, origin, stride = self.by_piece[run][piece].tolist()
        return slot, origin + row * stride + at, stride

    def _addresses(self, run: int, rows: Integers, pieces: Integers) -> tuple[Mapped, Integers]:
        slots, origins, strides = self.by_piece[run].take(pieces, axis=0).T
        mapped, bases = self._maps.holding(slots)
        return mapped, bases + origins + rows * strides

    def copy(self, rows: Integers, outs: Sequence[Array | None]) -> None:
        """Copy `rows`, which must be in range, into each field's contiguous array, unless None."""
        pieces, is_bisected = None, _kernel and len(self.ends) <= _MAX_BISECTED
        for run, (places, fields) in enumerate(self._runs):
            wanted = [(at, size, out) for n, at, size in fields if (out := outs[n]) is not None]
            mapped = self._maps.mapped
            if not wanted or (
                is_bisected and _gather(rows, self.ends, places, mapped.addresses, wanted)
            ):
                continue
            pieces = self.pieces_of(rows) if pieces is None else pieces
            mapped, addresses = self._addresses(run, rows, pieces)
            if not (_kernel and _gather(addresses, *_ONE_PIECE, wanted)):
                _copy(addresses, wanted)


def _gather(rows: Integers, ends: Integers, run: Array, mapped: Integers, wanted: _Wanted) -> bool:
    parts = [(at, size, address_of(out, size * len(rows))) for at, size, out in wanted]
    return bool(_kernel(rows, ends, run, mapped, np.array(parts), np.empty(len(rows), np.int64)))


def _copy(addresses: Integers, wanted: _Wanted) -> None:
    first, (last, last_size, _) = wanted[0][0], wanted[-1]
    span = last + last_size - first
    if len(wanted) == 1:
        read_at(addresses + first, span, wanted[0][2])
        return
    records = read_at(addresses + first, span)
    for at, size, out in wanted:
        out[...] = records[:, at - first : at - first + size].view(out.dtype).reshape(out.shape)


_Run = _ByteRun  # the name in earlier pickles of a FileDataset
