"""A batch of images that differ in size, as a table of addresses and strides."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ..._kernels.codes import ADDRESS, CHANNEL_STEP, CHANNELS, HEIGHT, SLACK, WIDTH, X_STEP, Y_STEP
from ..._types import Array, Integers
from .jpeg import Jpeg
from .kernels import load_kernel, tables

SourceImage: TypeAlias = "Array | Jpeg | Exception"
"""An image to load. An array is `[H, W, C]`, with `SLACK` readable bytes after it."""
_BLOCK, _MAX_BLOCKS = 16 << 20, 4
_BLANK = np.zeros(3 + SLACK, np.uint8)[:3].reshape(1, 1, 3)


class ScratchMemory(threading.local):
    """A thread's working memory. Reusing it spares a page fault for every 4 kB of every step."""

    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self.reset()

    def reset(self) -> None:
        """Make all memory that was taken available again."""
        self._blocks = [block for block in self._blocks if len(block) == _BLOCK][:_MAX_BLOCKS]
        self._block = self._used = 0

    def take(self, size: int) -> Array:
        needed = (size + 2 * SLACK) & -SLACK
        blocks = self._blocks
        while self._block < len(blocks) and self._used + needed > len(blocks[self._block]):
            self._block, self._used = self._block + 1, 0
        if self._block == len(self._blocks):
            self._blocks.append(np.empty(max(_BLOCK, needed), np.uint8))
        self._used += needed
        return self._blocks[self._block][self._used - needed :][:size]


class RaggedImageBatch:
    """Images that crops and flips only re-address. Other ops write copies, so sources stay intact.

    A JPEG is decoded when its pixels are first needed, and only down to its last row that is left.
    """

    def __init__(self, table: Integers, memory: ScratchMemory, owner: Any) -> None:
        self.table, self._memory, self._owner = table, memory, owner
        self.rows = np.arange(len(table))
        self.failures: dict[int, Exception] = {}
        """The error of each failed image, which goes through the ops with meaningless pixels."""
        self._encoded: list[tuple[int, Jpeg, Array]] = []
        self._is_borrowed = False
        """Whether some images lie in the user's memory, which has no slack."""
        self._last: Array = _BLANK
        """The memory that the last kernel wrote."""
        self._is_whole = False
        """Whether `_last` holds all the images, as they are now."""

    @classmethod
    def of_planes(cls, planes: Array, rows: Integers, memory: ScratchMemory) -> RaggedImageBatch:
        """Return a batch of `rows`, all in range, of `[N, C, H, W]` bytes in any strides."""
        _, channels, height, width = planes.shape
        step, channel_step, y_step, x_step = planes.strides
        table = np.empty((len(rows), 7), np.int64)
        table[:] = 0, height, width, channels, y_step, x_step, channel_step
        table[:, ADDRESS] = planes.ctypes.data + rows * step
        images = cls(table, memory, planes)
        images._is_borrowed = True
        return images

    @classmethod
    def of_images(cls, sources: Sequence[SourceImage], memory: ScratchMemory) -> RaggedImageBatch:
        given = (_BLANK if isinstance(s, Exception) else s for s in sources)
        arrays = [memory.take(s.size).reshape(s.shape) if isinstance(s, Jpeg) else s for s in given]
        table = [(a.ctypes.data, *a.shape, a.shape[1] * a.shape[2], a.shape[2], 1) for a in arrays]
        images = cls(np.array(table, np.int64), memory, arrays)
        for row, source in enumerate(sources):
            if isinstance(source, Jpeg):
                images._encoded.append((row, source, arrays[row]))
            elif isinstance(source, Exception):
                images.failures[row] = source
        return images

    def sizes(self, rows: Integers) -> tuple[Integers, Integers]:
        return self.table[rows, HEIGHT], self.table[rows, WIDTH]

    def crop(self, rows: Integers, top: Any, left: Any, heights: Any, widths: Any) -> None:
        """Crop some images to boxes, each of which must lie inside its image."""
        part = self.table[rows]
        part[:, ADDRESS] += top * part[:, Y_STEP] + left * part[:, X_STEP]
        part[:, HEIGHT], part[:, WIDTH] = heights, widths
        self.table[rows], self._is_whole = part, False

    def flip(self, rows: Integers, *, vertically: bool) -> None:
        length, step = (HEIGHT, Y_STEP) if vertically else (WIDTH, X_STEP)
        self.table[rows, ADDRESS] += (self.table[rows, length] - 1) * self.table[rows, step]
        self.table[rows, step] *= -1
        self._is_whole = False

    def repeat_first_channel(self, rows: Integers, channels: int) -> None:
        self.table[rows, CHANNELS], self.table[rows, CHANNEL_STEP] = channels, 0
        self._is_whole = False

    def pack(self, rows: Integers) -> None:
        self.run("arrange", rows, np.zeros((len(rows), 6)))

    def run(
        self, kernel: str, rows: Integers, parameters: Array, sizes: Any = None, scratch: int = 0
    ) -> None:
        """Replace some images by what a kernel makes of them, in new `sizes` or their own."""
        if not len(rows):
            return
        self._decode()
        sources = self.table.take(rows, axis=0)
        targets = sources.copy()
        if sizes is not None:
            targets[:, HEIGHT], targets[:, WIDTH] = sizes
        size, is_scattered = tables().lay_out(sources, targets)
        if kernel != "arrange" and (is_scattered or self._is_borrowed):
            self.pack(self.rows if self._is_borrowed else rows)
            sources = self.table.take(rows, axis=0)
        written = self._memory.take(size)
        targets[:, ADDRESS] += written.ctypes.data
        working = self._memory.take(scratch).ctypes.data if scratch else 0
        load_kernel(kernel)(sources, targets, np.ascontiguousarray(parameters, float), working)
        self.table[rows], self._last = targets, written
        self._is_whole = len(rows) == len(self.rows)
        self._is_borrowed &= not self._is_whole

    def _decode(self) -> None:
        for row, jpeg, array in self._encoded:
            address, height, _, _, y_step, _, _ = self.table[row].tolist()
            last = max(address, address + (height - 1) * y_step) - array.ctypes.data
            try:
                jpeg.decode(array, rows=last // abs(y_step) + 1)
            except Exception as error:
                self.failures.setdefault(row, error)
        self._encoded.clear()

    def arrays(self, rows: Integers) -> list[Array]:
        """Return copies of some images, which last until the scratch memory is reset."""
        shapes = self.table[rows, HEIGHT : CHANNELS + 1]
        self.pack(rows)
        parts = np.split(self._last, shapes.prod(axis=1).cumsum()[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes.tolist(), strict=True)]

    def batch(self, shape: Sequence[int]) -> Array:
        """Return an `[N, C, H, W]` array, or raise `IndexError` if an image has another shape."""
        channels, height, width = shape
        self._decode()
        differ = (self.table[:, HEIGHT : CHANNELS + 1] != (height, width, channels)).any(axis=1)
        for row in np.flatnonzero(differ).tolist():
            if row not in self.failures:
                raise IndexError("an image has another size than the others")
            self.table[row] = _BLANK.ctypes.data, height, width, channels, 0, 0, 0
        if differ.any() or not self._is_whole:
            self.pack(self.rows)
        return self._last.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
