"""The taps of resampling along one axis: which input pixels each output pixel sums, and how."""

from __future__ import annotations

import math

import numpy as np

from .addresses import doubles_at, ints_at
from .codes import BICUBIC, BILINEAR, BOX, HAMMING, LANCZOS, NEAREST, NEAREST_EXACT, PILLOW
from .jit import helper

_BITS = 22
"""The precision of Pillow's weights. torch takes the most at which its weights fit 16 bits."""
_HAMMING_BASE, _HAMMING_SWING = float(np.float32(0.54)), float(np.float32(0.46))


@helper
def _sinc(x: float) -> float:
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@helper
def _filter(x: float, kind: int) -> float:
    distance = abs(x)
    if kind == BILINEAR:
        return max(0.0, 1.0 - distance)
    if kind == BICUBIC:  # the Catmull-Rom spline
        if distance < 1.0:
            return (1.5 * distance - 2.5) * distance * distance + 1.0
        far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5
        return far if distance < 2.0 else 0.0
    if kind == BOX:
        return 1.0 if -0.5 < x <= 0.5 else 0.0
    if kind == HAMMING:
        window = _HAMMING_BASE + _HAMMING_SWING * math.cos(distance * math.pi) if x else 1.0
        return _sinc(distance) * window if distance < 1.0 else 0.0
    return _sinc(x) * _sinc(x / 3) if -3.0 <= x < 3.0 else 0.0


@helper
def write_taps(
    length: int,
    size: int,
    kind: int,
    library: int,
    begin: int,
    end: int,
    low: int,
    high: int,
    at: int,
) -> tuple[int, int]:
    """Write, for outputs `begin:end` of `size`, each one's first tap and then the weights.

    Taps count from input `low`, and stay below `high`. All outputs have as many, some of no weight,
    so that the loops over them have one length. Returns that number and the weights' bits.
    """
    outputs, step = end - begin, length / size
    starts, weights = ints_at(at), ints_at(at + 4 * outputs)
    if kind in (NEAREST, NEAREST_EXACT):
        centre = step / 2
        for out in range(end):
            if library == PILLOW:
                pixel = int(centre)
            else:
                pixel = int(np.float32(out + 0.5 * (kind != NEAREST)) * np.float32(step))
            if out >= begin:
                starts[out - begin], weights[out - begin] = min(pixel, high - 1) - low, 1 << _BITS
            centre += step
        return 1, _BITS

    radius = 3.0 if kind == LANCZOS else 2.0 if kind == BICUBIC else 0.5 if kind == BOX else 1.0
    reach, inverse, count = max(step, 1.0) * radius, 1.0 / max(step, 1.0), 1
    for out in range(begin, end):
        centre = (out + 0.5) * step
        first, stop = max(low, int(centre - reach + 0.5)), min(high, int(centre + reach + 0.5))
        count = max(count, stop - first)
    exact, largest = doubles_at((at + 4 * outputs * (count + 1) + 7) & -8), 0.0
    for out in range(outputs):
        centre, total = (begin + out + 0.5) * step, 0.0
        first, stop = max(low, int(centre - reach + 0.5)), int(centre + reach + 0.5)
        start = min(first, high - count)
        starts[out] = start - low
        for pixel in range(start, start + count):
            is_tap = first <= pixel < stop
            weight = _filter((pixel - centre + 0.5) * inverse, kind) if is_tap else 0.0
            exact[out * count + pixel - start] = weight
            total += weight
        for tap in range(out * count, (out + 1) * count):
            exact[tap] /= total if total else 1.0
            largest = max(largest, exact[tap])
    bits = _BITS
    while library != PILLOW and int(0.5 + largest * (1 << bits)) >= 1 << 15:
        bits -= 1
    for tap in range(outputs * count):
        weights[tap] = int(exact[tap] * (1 << bits) + (0.5 if exact[tap] >= 0 else -0.5))
    return count, bits
