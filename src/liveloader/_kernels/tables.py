"""The bookkeeping around the ragged kernels, which in NumPy would cost as much as they do."""

from __future__ import annotations

import numpy as np

from .._types import Array, Integers
from .codes import ADDRESS, CHANNEL_STEP, CHANNELS, HEIGHT, WIDTH, X_STEP, Y_STEP
from .hashing import GOLDEN, uniform
from .jit import short_kernel


@short_kernel
def lay_out(sources: Array, targets: Array) -> tuple[int, bool]:
    """Put the targets, whose sizes are given, end to end from address 0.

    Returns their bytes, and whether any source has rows that are not one run of bytes.
    """
    end, is_scattered = 0, False
    for n in range(len(sources)):
        channels = sources[n, CHANNELS]
        is_scattered |= sources[n, X_STEP] != channels or sources[n, CHANNEL_STEP] != 1
        targets[n, ADDRESS], targets[n, X_STEP], targets[n, CHANNEL_STEP] = end, channels, 1
        targets[n, Y_STEP] = targets[n, WIDTH] * channels
        end += targets[n, Y_STEP] * targets[n, HEIGHT]
    return end, is_scattered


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
