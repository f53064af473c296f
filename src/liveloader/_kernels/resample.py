"""The resample family: antialiased resizing, across and then down, in fixed point."""

from __future__ import annotations

import numpy as np

from .._types import Array
from .addresses import BYTES_AT_ONCE, ROWS_AT_ONCE, across_rgb, bytes_at, doubles_at, down, ints_at
from .codes import ADDRESS, BICUBIC, BILINEAR, CHANNELS, HEIGHT, NEAREST, PILLOW, WIDTH, Y_STEP
from .jit import helper, kernel
from .simd import copy_bytes

_BITS = 22
"""Pillow's precision. torch takes the most at which its weights fit 16 bits."""


@helper
def _filter(x: float, kind: int) -> float:
    x = abs(x)
    if kind == BILINEAR:
        return max(0.0, 1.0 - x)
    if x < 1.0:  # the Catmull-Rom spline
        return (1.5 * x - 2.5) * x * x + 1.0
    return (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5 if x < 2.0 else 0.0


@helper
def _nearest(
    length: int, size: int, kind: int, library: int, starts_at: int, weights_at: int
) -> None:
    starts, weights, step = ints_at(starts_at), ints_at(weights_at), length / size
    centre = step / 2
    for out in range(size):
        if library == PILLOW:
            pixel = int(centre)
        else:
            pixel = int(np.float32(out + 0.5 * (kind != NEAREST)) * np.float32(step))
        starts[out], weights[out] = min(pixel, length - 1), 1 << _BITS
        centre += step


@helper
def _taps(length: int, size: int, kind: int, library: int, starts_at: int) -> tuple[int, int]:
    """Each output pixel's first tap, and after those the weights. Gives their number and bits.

    All have as many taps, some of no weight, so that the loops over them have one length.
    """
    weights_at = starts_at + 4 * size
    if kind != BILINEAR and kind != BICUBIC:
        _nearest(length, size, kind, library, starts_at, weights_at)
        return 1, _BITS
    step = length / size
    reach, inverse = max(step, 1.0) * (2.0 if kind == BICUBIC else 1.0), 1.0 / max(step, 1.0)
    count = min(length, int(2 * reach) + 1)
    starts, weights = ints_at(starts_at), ints_at(weights_at)
    exact, largest = doubles_at((weights_at + 4 * size * count + 7) & -8), 0.0
    for out in range(size):
        centre, total = (out + 0.5) * step, 0.0
        first, stop = max(0, int(centre - reach + 0.5)), int(centre + reach + 0.5)
        start = min(first, length - count)
        starts[out] = start
        for pixel in range(start, start + count):
            weight = (
                _filter((pixel - centre + 0.5) * inverse, kind) if first <= pixel < stop else 0.0
            )
            exact[out * count + pixel - start] = weight
            total += weight
        for tap in range(out * count, (out + 1) * count):
            exact[tap] /= total
            largest = max(largest, exact[tap])
    bits = _BITS
    while library != PILLOW and int(0.5 + largest * (1 << bits)) >= 1 << 15:
        bits -= 1
    for tap in range(size * count):
        weights[tap] = int(exact[tap] * (1 << bits) + (0.5 if exact[tap] >= 0 else -0.5))
    return count, bits


@helper
def _one(source_at: int, step: int, weights_at: int, count: int, bits: int) -> int:
    source, weights, total = bytes_at(source_at), ints_at(weights_at), 1 << (bits - 1)
    for tap in range(count):
        total += source[tap * step] * weights[tap]
    return min(max(total >> bits, 0), 255)


@helper
def _across(
    source: Array, out: int, out_step: int, size: int, kind: int, library: int, starts_at: int
) -> None:
    height, step, channels = source[HEIGHT], source[Y_STEP], source[CHANNELS]
    count, bits = _taps(source[WIDTH], size, kind, library, starts_at)
    starts, weights = ints_at(starts_at), starts_at + 4 * size
    if channels == 3 and height >= ROWS_AT_ONCE:
        for rows in range(0, height, ROWS_AT_ONCE):
            y = min(rows, height - ROWS_AT_ONCE)  # the last ones overlap those before them
            at, to = source[ADDRESS] + y * step, out + y * out_step
            for x in range(size):
                own = weights + 4 * count * x
                across_rgb(at + 3 * starts[x], step, to + 3 * x, out_step, own, count, bits)
        return
    for y in range(height):
        line = bytes_at(out + y * out_step)
        for x in range(size):
            at, own = source[ADDRESS] + y * step + starts[x] * channels, weights + 4 * count * x
            for channel in range(channels):
                line[x * channels + channel] = _one(at + channel, channels, own, count, bits)


@helper
def _down(
    source: int, step: int, height: int, target: Array, kind: int, library: int, starts_at: int
) -> None:
    size, line, starts = target[HEIGHT], target[Y_STEP], ints_at(starts_at)
    if size == height:
        for y in range(size):
            copy_bytes(target[ADDRESS] + y * line, source + y * step, line)
        return
    count, bits = _taps(height, size, kind, library, starts_at)
    for y in range(size):
        at, to = source + starts[y] * step, target[ADDRESS] + y * line
        own = starts_at + 4 * (size + count * y)
        if line >= BYTES_AT_ONCE:
            for block in range(0, line, BYTES_AT_ONCE):
                i = min(block, line - BYTES_AT_ONCE)
                down(at + i, step, to + i, own, count, bits)
        else:
            for i in range(line):
                bytes_at(to)[i] = _one(at + i, step, own, count, bits)


@kernel
def run(sources: Array, targets: Array, parameters: Array, scratch: int) -> None:
    """The parameters are the filter and the library."""
    for n in range(len(sources)):
        source, target = sources[n], targets[n]
        kind, library = int(parameters[n, 0]), int(parameters[n, 1])
        at, step = scratch, target[Y_STEP] + 4
        taps_at = (scratch + source[HEIGHT] * step + 7) & -8
        if source[WIDTH] == target[WIDTH]:
            at, step = source[ADDRESS], source[Y_STEP]
        else:
            _across(source, at, step, target[WIDTH], kind, library, taps_at)
        _down(at, step, source[HEIGHT], target, kind, library, taps_at)
