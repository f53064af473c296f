"""A batch of 8-bit images that becomes floats on a device, by plain torch operations.

Those only move values and compute indices, so every device gives the same bits. None of them makes
the host wait for the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_INDICES = 8 << 20
"""The number of bytes that are looked up at once. Each needs an int32 index meanwhile."""


class ByteTable(NamedTuple):
    """The value of each byte in each channel. It is hashable, so that a device keeps one copy."""

    data: bytes
    dtype: torch.dtype

    def tensor(self) -> Tensor:
        return torch.frombuffer(bytearray(self.data), dtype=self.dtype)


class ErasedPixels(NamedTuple):
    """The pixels that random erasing overwrites. Where boxes overlap, their values are equal."""

    lines: Tensor
    """A column for each line of each box: its length, and the distance from its place in `values`
    to that of its first channel in the flattened batch."""
    values: Tensor
    """The `[C, pixels]` values of all lines, end to end."""


class ByteImages:
    """`[N, C, H, W]` bytes, with what turns them into the batch that the CPU would have made."""

    def __init__(
        self, pixels: Tensor, table: ByteTable, erased: ErasedPixels | None, shape: tuple[int, ...]
    ) -> None:
        self.pixels, self.table, self.erased = pixels, table, erased
        self.shape = shape
        """The shape of the finished batch, in which `N` may be split."""

    def reshape(self, *shape: int) -> ByteImages:
        return ByteImages(self.pixels, self.table, self.erased, shape)


class ImageFinisher:
    """The converter of `ByteImages` on one device. All its calls must be on the same stream."""

    def __init__(self) -> None:
        self._tables: dict[ByteTable, tuple[Tensor, Tensor]] = {}

    def __call__(self, images: ByteImages, copy: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the finished batch. `copy` takes a tensor to the device."""
        pixels = copy(images.pixels)
        if (known := self._tables.get(images.table)) is None:
            table = copy(images.table.tensor())
            starts = torch.arange(0, len(table), 256, dtype=torch.int32, device=pixels.device)
            known = self._tables[images.table] = table, starts.view(-1, 1, 1)
        table, starts = known
        # The batch itself is no view, since a view refuses `detach_()`.
        batch = table.new_empty(images.shape)
        flat, image_size = batch.view(-1), math.prod(pixels.shape[1:])
        count = max(1, _MAX_INDICES // image_size)
        for first in range(0, len(pixels), count):
            out = flat[first * image_size : (first + count) * image_size]
            # Unlike `table[indices]`, this does not widen the indices to int64.
            torch.index_select(table, 0, (pixels[first : first + count] + starts).view(-1), out=out)
        if images.erased is not None:
            _erase(flat, math.prod(pixels.shape[2:]), *map(copy, images.erased))
        return batch


def _erase(flat: Tensor, plane_size: int, lines: Tensor, values: Tensor) -> None:
    (lengths, distances), count = lines, values.shape[1]
    # Without `output_size`, the host would wait for the sum of the lengths.
    places = distances.repeat_interleave(lengths, output_size=count)
    places += torch.arange(count, device=flat.device)
    for channel, own in enumerate(values):
        flat[channel * plane_size :].index_copy_(0, places, own)
