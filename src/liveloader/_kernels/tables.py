"""Drawing numbers and erasing boxes, which in NumPy would cost as much as the ragged kernels."""

from __future__ import annotations

import numpy as np

from .._types import Array, Integers
from .hashing import GOLDEN, uniform
from .jit import short_kernel


@short_kernel
def fill_uniform(streams: Array, rows: Integers, place: int, out: Array) -> None:
    for number in range(len(out)):
        offset = np.uint64(place) + np.uint64(number) * GOLDEN
        for n in range(len(rows)):
            out[number, n] = uniform(streams[rows[n]] + offset)


@short_kernel
def fill_boxes(batch: Array, slots: Integers, boxes: Array, fill: Array) -> None:
    """Fill `boxes`, each a row, top, left, height and width, with a value for each channel."""
    for n in range(len(boxes)):
        top, left = boxes[n, 1], boxes[n, 2]
        for channel in range(len(fill)):
            plane, value = batch[slots[boxes[n, 0]], channel], fill[channel]
            for y in range(top, top + boxes[n, 3]):
                for x in range(left, left + boxes[n, 4]):
                    plane[np.uint64(y), np.uint64(x)] = value
