"""Gathering the fixed-size fields of rows from mapped files, by runs of adjacent bytes."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._kernels.loading import load
from .._types import Array, Integers
from .._util.addresses import address_of, read_at
from .maps import Mapped, Maps

_MAX_RUN = 4096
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
        return self.ends.searchsorted(rows, "right")

    def locate(self, number: int, rows: Integers, pieces: Integers) -> tuple[Mapped, Integers]:
        """Return a field's address in each row, after the object that keeps them mapped."""
        return self._addresses(*self._run_of(number), rows, pieces)

    def place_of(self, number: int, piece: int, row: int) -> tuple[int, int, int]:
        """Return the slot that holds a field of a piece, its offset at `row`, and its stride."""
        places, at = self._run_of(number)
        slot, origin, stride = places[:, piece].tolist()
        return slot, origin + row * stride + at, stride

    def by_piece(self) -> tuple[Array, dict[int, tuple[int, int]]]:
        """Return a slot, origin and stride by piece and run, and each field's run and start."""
        places = np.empty((len(self.ends), len(self._runs), 3), np.int64)
        starts = {}
        for number, run in enumerate(self._runs):
            places[:, number] = run.places.T
            starts |= {field: (number, at) for field, at, _ in run.fields}
        return places, starts

    def _run_of(self, number: int) -> tuple[Array, int]:
        return next((p, at) for p, fields in self._runs for n, at, _ in fields if n == number)

    def _addresses(
        self, places: Array, at: int, rows: Integers, pieces: Integers
    ) -> tuple[Mapped, Integers]:
        slots, origins, strides = places.take(pieces, axis=1)
        mapped, bases = self._maps.holding(slots)
        return mapped, bases + origins + rows * strides + at

    def copy(self, rows: Integers, outs: Sequence[Array | None]) -> None:
        """Copy `rows`, which must be in range, into each field's contiguous array, unless None."""
        for places, fields in self._runs:
            wanted = [(at, size, out) for n, at, size in fields if (out := outs[n]) is not None]
            if wanted and not (_kernel and self._copy_compiled(rows, places, wanted)):
                self._copy(rows, places, wanted)

    def _copy_compiled(
        self, rows: Integers, places: Array, wanted: Sequence[tuple[int, int, Array]]
    ) -> bool:
        parts = [(at, size, address_of(out, size * len(rows))) for at, size, out in wanted]
        mapped, work = self._maps.mapped, np.empty(len(rows), np.int64)
        return bool(_kernel(rows, self.ends, places, mapped.addresses, np.array(parts), work))

    def _copy(
        self, rows: Integers, places: Array, wanted: Sequence[tuple[int, int, Array]]
    ) -> None:
        first, (last, last_size, _) = wanted[0][0], wanted[-1]
        _keep_alive, addresses = self._addresses(places, first, rows, self.pieces_of(rows))
        span = last + last_size - first
        if len(wanted) == 1:
            read_at(addresses, span, wanted[0][2])
            return
        records = read_at(addresses, span)
        for at, size, out in wanted:
            out[...] = records[:, at - first : at - first + size].view(out.dtype).reshape(out.shape)


_Run = _ByteRun  # the name in earlier pickles of a FileDataset
