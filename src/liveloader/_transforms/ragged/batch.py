"""A batch of images that differ in size, as a table of addresses and strides."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._kernels import codes
from ..._kernels.codes import (
    ADDRESS,
    CHANNEL_STEP,
    CHANNELS,
    COLUMNS,
    HEIGHT,
    PLACE,
    WIDTH,
    X_STEP,
    Y_STEP,
)
from ..._types import Array, Integers
from ..._util.addresses import address_of
from .decoders import decode_with_pillow
from .kernels import call_kernels, load_kernel
from .scratch import ScratchMemory

BLANK = np.zeros((1, 1, 3), np.uint8)
"""The pixels of an image that could not be read."""
_SAME_SIZES, _NO_PARAMETERS = np.empty((0, 0), np.int64), np.empty((0, 0))


def describe(pixels: Array) -> list[int]:
    """Return the table's row for `[H, W, C]` bytes in any strides."""
    return [pixels.ctypes.data, *pixels.shape, *pixels.strides, codes.WITHOUT_SLACK, 0, 0, 0]


class RaggedImageBatch:
    """Images whose ops are recorded, and run when `batch` or `arrays` asks for the pixels.

    Crops and flips only change the table, so a JPEG is decoded only as far as they leave it. Other
    ops write copies, so sources stay intact. `owner` keeps the memory of those alive.
    """

    def __init__(self, table: Integers, memory: ScratchMemory, owner: Any) -> None:
        self.table, self._memory, self._owners = table, memory, [owner]
        self.rows = np.arange(len(table))
        self.failures: dict[int, Exception] = {}
        """The error of each failed image, which goes through the ops with meaningless pixels."""
        self._calls: list[Integers] = []
        self._largest = self._scratch = self._decode = 0
        self._arrange = load_kernel("arrange").addresses["run"]
        if (is_encoded := table[:, PLACE] == codes.ENCODED).any():
            self._decode = load_kernel("decode").addresses["run"]
            self._scratch = int(table[is_encoded, codes.DECODING_SCRATCH].max())

    @classmethod
    def of_planes(cls, planes: Array, rows: Integers, memory: ScratchMemory) -> RaggedImageBatch:
        """Return a batch of `rows`, all in range, of `[N, C, H, W]` bytes in any strides."""
        table = np.empty((len(rows), COLUMNS), np.int64)
        table[:] = describe(planes[0].transpose(1, 2, 0))
        table[:, ADDRESS] += rows * planes.strides[0]
        return cls(table, memory, planes)

    def sizes(self, rows: Integers) -> tuple[Integers, Integers]:
        own = self.table.take(rows, axis=0)
        return own[:, HEIGHT], own[:, WIDTH]

    def crop(self, rows: Integers, top: Any, left: Any, heights: Any, widths: Any) -> None:
        """Crop some images to boxes, each of which must lie inside its image."""
        part = self.table[rows]
        part[:, ADDRESS] += top * part[:, Y_STEP] + left * part[:, X_STEP]
        part[:, HEIGHT], part[:, WIDTH] = heights, widths
        self.table[rows] = part

    def flip(self, rows: Integers, *, vertically: bool) -> None:
        length, step = (HEIGHT, Y_STEP) if vertically else (WIDTH, X_STEP)
        self.table[rows, ADDRESS] += (self.table[rows, length] - 1) * self.table[rows, step]
        self.table[rows, step] *= -1

    def repeat_first_channel(self, rows: Integers, channels: int) -> None:
        self.table[rows, CHANNELS], self.table[rows, CHANNEL_STEP] = channels, 0

    def run(
        self, kernel: str, rows: Integers, parameters: Array, sizes: Any = None, scratch: int = 0
    ) -> None:
        """Replace some images by what a kernel makes of them, in new `sizes` or their own."""
        if not len(rows):
            return
        new_sizes = _SAME_SIZES
        if sizes is not None:
            new_sizes = np.empty((2, len(rows)), np.int64)
            new_sizes[0], new_sizes[1] = sizes
        self._owners.append(parameters := np.ascontiguousarray(parameters, float))
        self._scratch = max(self._scratch, scratch)
        self._record(load_kernel(kernel).addresses["run"], rows, new_sizes, parameters, 0)

    def _record(
        self, function: int, rows: Integers, sizes: Integers, parameters: Array, out: int
    ) -> None:
        calls = np.empty((3 * len(rows), codes.CALL_COLUMNS), np.int64)
        functions = function, self._decode, self._arrange
        count, largest = call_kernels().record(
            self.table, rows, sizes, functions, parameters, out, calls
        )
        self._calls.append(calls[:count])
        self._largest = max(self._largest, largest)

    def _finish(self, size: int) -> Array:
        """Run all ops, and return the images' planes end to end, which take `size` bytes."""
        out = self._memory.take(size)
        self._record(self._arrange, self.rows, _SAME_SIZES, _NO_PARAMETERS, address_of(out, 1))
        calls = np.concatenate(self._calls)
        order = calls[:, codes.ROW].argsort(kind="stable")
        sizes = self._largest, self._largest, self._scratch
        memory = [address_of(self._memory.take(max(size, 1)), 1) for size in sizes]
        while (done := call_kernels().run(calls, order, *memory)) < len(order):
            order = order[done:]
            self._leave_to_pillow(calls[order[0]])
        self._calls, self._largest, self._scratch = [], 0, 0
        return out

    def _leave_to_pillow(self, call: Integers) -> None:
        """Turn a call of the decoder that has failed into a copy of Pillow's pixels."""
        source = call[codes.SOURCE : codes.TARGET]
        address, height, width, channels, full_width = source[: Y_STEP + 1].tolist()
        data = ctypes.string_at(int(source[codes.FILE]), int(source[codes.FILE_SIZE]))
        top, left = divmod(address, full_width)
        try:
            pixels = decode_with_pillow(data)[top : top + height, left : left + width, :channels]
        except Exception as error:
            self.failures.setdefault(int(call[codes.ROW]), error)
            pixels = BLANK[..., :channels]
        self._owners.append(pixels)
        call[codes.FUNCTION] = self._arrange
        source[:] = describe(np.broadcast_to(pixels, (height, width, channels)))

    def arrays(self) -> list[Array]:
        """Return the images as `[C, H, W]` arrays, which last until the scratch memory is reset."""
        shapes = self.table[:, [CHANNELS, HEIGHT, WIDTH]]
        ends = shapes.prod(axis=1).cumsum()
        parts = np.split(self._finish(int(ends[-1])), ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes.tolist(), strict=True)]

    def batch(self, shape: Sequence[int]) -> Array:
        """Return an `[N, C, H, W]` array, or raise `IndexError` if an image has another shape."""
        channels, height, width = shape
        differ = (self.table[:, HEIGHT : CHANNELS + 1] != (height, width, channels)).any(axis=1)
        for row in np.flatnonzero(differ).tolist():
            if row not in self.failures:
                raise IndexError("an image has another size than the others")
            self.table[row] = describe(np.broadcast_to(BLANK[..., :1], (height, width, channels)))
        return self._finish(len(self.rows) * channels * height * width).reshape(-1, *shape)
