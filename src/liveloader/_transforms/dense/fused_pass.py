"""The pass that runs any number of index maps and then a lookup table in one kernel call."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels.loading import load
from ..._types import Array, Integers
from ..._util.arrays import as_array
from .ops import COLUMNS, ROWS, IndexMap
from .stored import Stored

_TOLERANCE = 1e-6
_STREAMING_BYTES = 512 << 10
"""The size from which a batch would not stay in a core's cache, and is written past it."""
_NONE = np.empty(0, dtype=np.int64)
_FIRST = np.zeros(1, dtype=np.int64)
_NO_FORMULA = np.empty(0, dtype=np.float32)


def ramp(channels: int) -> Tensor:
    """Return an image with every byte in every channel. Converting it gives a lookup table."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").repeat(channels, 1, 1)


class FusedPass:
    """A pass that moves the pixels of images of one shape, and maps their bytes by `table`.

    A multiply-add that is within 1e-6 of the table may replace it.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        moves: Sequence[IndexMap],
        fill: Tensor | None,
        table: Tensor | None,
    ) -> None:
        channels, *sizes = shape
        self._arrangement, self.table = (shape, dtype, moves, fill), table
        self.moves = _merged(moves, sizes)
        for move in moves:
            sizes[move.axis] = move.size
        self.shape = (channels, *sizes)
        self.dtype = dtype if table is None else table.dtype
        self.array_type = as_array(torch.empty(1, dtype=self.dtype, device="cpu")).dtype

        self._source_type = np.dtype(f"u{dtype.itemsize}")
        self._fill = np.zeros(channels, self._source_type)
        if fill is not None:
            self._fill[:] = as_array(fill).view(self._source_type)
        # Whatever the type, a value is only copied, so one kernel serves all types of a size.
        to_floats = table is not None and self.dtype == torch.float32
        self._out_type = np.dtype("f4" if to_floats else f"u{self.dtype.itemsize}")
        self._formula = _NO_FORMULA if to_floats else None
        self._table = np.empty(0, self._out_type)
        if table is not None:
            self._table = as_array(table).flatten().view(self._out_type)

        last_first = self.moves[::-1]
        self._moves, self._maps = _pack(last_first, *sizes)
        self._odds = np.array([-1.0 if m.odds is None else m.odds for m in last_first])
        self._scratch = _Scratch(len(self.moves), self.shape, self._source_type)
        self._augment: Callable[..., None] | None = None

    def prepare(self) -> None:
        """Compile or load the kernel, and choose between table and formula."""
        if self._augment is None:
            augment = self._load()
            if self._formula is not None:
                self._formula = _fit(self._table.tobytes())
            self._augment = augment

    def without_table(self) -> FusedPass:
        """Return the pass that draws and moves as this does, and leaves the bytes as they are."""
        return FusedPass(*self._arrangement, None)

    def value_of_each_byte(self) -> Array:
        """Return the `[C, 256]` values that the kernel writes: the table's, or the formula's."""
        every_byte = ramp(self.shape[0])
        values = np.empty((len(every_byte), 256), self.array_type)
        probe = FusedPass(every_byte.shape, torch.uint8, [], None, self.table)
        probe.write(Stored(every_byte[None]), _FIRST, None, _FIRST, 0, values)
        return values

    def _load(self) -> Callable[..., None]:
        nothing = Stored(np.empty((0, 1, 1, 1), self._source_type)).flat()
        images = load(
            "images",
            lambda images: self._run(images.augment, *nothing, _NONE, _NONE, _NONE, 0, _NO_FORMULA),
        )
        augment: Callable[..., None] = images.augment
        return augment

    def write(
        self,
        stored: Stored,
        rows: Integers,
        slots: Integers | None,
        positions: Integers,
        seed: int,
        out: Array,
    ) -> None:
        """Write `stored[rows]` to `out[slots]`, drawing from `seed` and `positions[slots]`."""
        if self._augment is None:
            self.prepare()
        slots = _NONE if slots is None else slots
        self._run(self._augment, *stored.flat(), rows, slots, positions, seed, out)

    def _run(
        self,
        augment: Any,
        source: Array,
        layout: Integers,
        rows: Integers,
        slots: Integers,
        positions: Integers,
        seed: int,
        out: Array,
    ) -> None:
        scratch = self._scratch
        augment(
            source,
            layout,
            rows,
            slots,
            positions,
            seed,
            scratch.choices,
            self._moves,
            self._odds,
            self._maps,
            self._fill,
            self._formula,
            self._table,
            np.frombuffer(out, self._out_type),
            out.nbytes >= _STREAMING_BYTES,
            self.shape[1],
            scratch.pixels,
            scratch.image,
        )


class _Scratch(threading.local):
    def __init__(self, moves: int, shape: Sequence[int], source_type: np.dtype[Any]) -> None:
        self.choices = np.empty(moves, dtype=np.int64)
        self.pixels = np.empty(shape[1] + shape[2], dtype=np.int64)
        self.image = np.empty(math.prod(shape), source_type)


def _merged(moves: Sequence[IndexMap], sizes: Sequence[int]) -> list[IndexMap]:
    """Fold each fixed move into the next on its axis, leaving at least one for each axis."""
    fixed = {axis: IndexMap.fixed(axis, np.arange(sizes[axis])) for axis in (ROWS, COLUMNS)}
    merged = []
    for move in moves:
        if move.axis in fixed:
            move = move.after(fixed.pop(move.axis))
        if move.draws:
            merged.append(move)
        else:
            fixed[move.axis] = move
    return [*merged, *fixed.values()]


def _pack(last_first: Sequence[IndexMap], height: int, width: int) -> tuple[Integers, Integers]:
    """Return the kernel's `moves` and `maps` arguments."""
    spans = {ROWS: (0, height), COLUMNS: (height, height + width)}
    rows, start, seen = [], 0, set()
    for move in last_first:
        rows.append((*spans[move.axis], move.axis not in seen, start, move.choices, move.spacing))
        seen.add(move.axis)
        start += len(move.map)
    maps = np.concatenate([move.map for move in last_first])
    return np.array(rows, dtype=np.int64), maps.astype(np.int64)


@functools.lru_cache(maxsize=64)
def _fit(table_bytes: bytes) -> Array:
    """Return a formula by which the kernel reproduces a float32 table, or else an empty one."""
    table = np.frombuffer(table_bytes, np.float32).reshape(-1, 256).astype(np.float64)
    if not np.isfinite(table).all():
        return _NO_FORMULA
    probe = FusedPass((1, 1, 256), torch.uint8, [], None, ramp(1).float())
    probe._augment = probe._load()
    every_byte, got = (
        Stored(np.arange(256, dtype=np.uint8).reshape(1, 1, 1, 256)),
        np.empty(256, "f4"),
    )

    def fits(formula: Array, wanted: Array) -> bool:
        probe._formula = formula
        probe.write(every_byte, _FIRST, None, _FIRST, 0, got)
        # Merely scaled values are often multiplied back and truncated, so they must be exact.
        tolerance = 0.0 if wanted[0] == 0 else _TOLERANCE
        inside = wanted.min() <= got.min() and got.max() <= wanted.max()
        return bool(inside and np.abs(got - wanted).max() <= tolerance)

    formulas = []
    for wanted in table:
        secant = (wanted[255] - wanted[0]) / 255
        slopes = [secant, wanted[1] - wanted[0], secant * (1 - 2**-24), secant * (1 - 2**-23)]
        candidates = np.array([[s, s - float(np.float32(s)), wanted[0]] for s in slopes], "f4")
        formula = next((formula for formula in candidates if fits(formula, wanted)), None)
        if formula is None:
            return _NO_FORMULA
        formulas.append(formula)
    return np.concatenate(formulas)
