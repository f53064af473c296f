"""Kernels that weigh each pixel's neighbours: box and Gaussian blurs, and 3×3 filters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..addresses import NARROW, WIDE, bytes_at, rows_to_strip, strip_to_rows
from ..jit import helper, kernel
from ..simd import copy_bytes
from .vectors import BYTE, FLOAT, INT, LONG, SHORT, Value, Variable, inlined, loop, when

_f: Any = np.float32
_int: Any = np.int64
"""Passing a constant through this keeps Numba from compiling the callee for that one value."""
_GAUSSIAN_PASSES = 3
_NARROW_REACH = 8
"""The reach from which a box is seldom free of near ties, so that looking for them is wasted."""


def _weigh_wide(near: Value, far: Value, reach: Value, weight: Value) -> Value:
    """Return the rounded mean of a box, whose `near` pixels each have `weight` out of 2**24.

    The two `far` pixels, one beyond each end, share the rest.
    """
    far_weight = (weight.like(1 << 24) - (reach * 2 + 1) * weight) >> 1
    return (near * weight.to(INT) + far * far_weight.to(INT) + (1 << 23)) >> 24


def _weigh_narrow(near: Value, far: Value, reach: Value, weight: Value) -> Value:
    """Return the same in 16-bit lanes, where `_fits_narrow` holds.

    The mean is `far / 2 + excess * weight / 2**25`, if the weight's lowest bit is left out.
    """
    excess, half = near + near - far * (reach * 2 + 1).to(SHORT), weight >> 1
    upper, lower = ((half + 0x8000) >> 16).to(SHORT), half.to(SHORT)
    product = excess * upper + excess.high_product(lower, unsigned=False)
    return ((product >> 7) + far + 1) >> 1 & 255


@inlined
def _fits_narrow(reach: Value, weight: Value) -> Value:
    """Return whether no box's mean is so near a tie that the weight's lowest bit could move it."""
    is_near_tie = Variable((reach >= _NARROW_REACH).repeated(8))
    with (
        when((weight & 1 > 0) & (reach < _NARROW_REACH)),
        loop((reach * 2 + 1) * 510 + 1, 8) as first,
    ):
        # `far` has the parity of `excess`. A negative excess mirrors a positive one.
        excess = first.to(INT).counting(8)
        fraction, doubt = excess * (weight >> 1).to(INT) + (excess + 1 << 23), (excess >> 1) + 256
        is_near_tie.set(is_near_tie.get() | ((fraction + doubt & 0xFFFFFF) < doubt + doubt))
    return (~is_near_tie.get().any()).to(LONG)


def _box_pass(
    item: Any, weigh: Callable[..., Value], *, is_thin: bool = False
) -> Callable[..., int]:
    """Return the loop that blurs down `count` lines of `WIDE` bytes, repeating the outermost.

    It sums in lanes of `item`. A thin box has a `reach` of 0, and so needs no running sum.
    """

    def emit(source: Value, step: Value, out: Value, out_step: Value, *rest: Value) -> None:
        count, reach, weight = rest
        last, reach = count - 1, reach.like(0) if is_thin else reach

        def line(number: Value) -> list[Value]:
            words = (source + number * step).load(BYTE, WIDE).view(item)
            return [(words >> bits) & 255 for bits in range(0, item.width, 8)]

        # The sums start as those of the line before the first.
        within, first = reach.at_most(last), line(last.like(0))
        sums = [
            Variable(before * (reach + 1).to(item) + after * (reach - within).to(item))
            for before, after in zip(first, line(last), strict=True)
        ]
        with loop(within) as y:
            for total, part in zip(sums, line(y), strict=True):
                total.set(total.get() + part)
        entering = [Variable(part) for part in line(within)]
        with loop(count) as y:
            below = line((y + reach + 1).at_most(last))
            above = [each.get() for each in sums] if is_thin else line((y - reach - 1).at_least(0))
            words = first[0].like(0)
            for n, total in enumerate(sums):
                total.set(total.get() - above[n] + entering[n].get())
                entering[n].set(below[n])
                words = words | weigh(total.get(), above[n] + below[n], reach, weight) << 8 * n
            (out + y * out_step).store(words)

    return inlined(emit)


_wide_pass, _narrow_pass = _box_pass(INT, _weigh_wide), _box_pass(SHORT, _weigh_narrow)
_thin_pass = _box_pass(SHORT, _weigh_narrow, is_thin=True)


@helper
def _box(radius: Any) -> tuple[int, int, int]:
    """Return a box's whole reach, the weight within that, and whether 16 bits are enough."""
    reach, weight = int(radius), int(_f(1 << 24) / (radius * _f(2) + _f(1)))
    return reach, weight, _fits_narrow(reach, weight)


@helper
def _box_passes(
    source: int,
    step: int,
    out: int,
    out_step: int,
    count: int,
    box: tuple[int, int, int],
    passes: int,
    free: int,
) -> None:
    """Blur down a strip `passes` times, by way of two strips at `free`."""
    reach, weight, is_narrow = box
    for left in range(passes - 1, -1, -1):
        to, to_step = (free + (left & 1) * WIDE * count, WIDE) if left else (out, out_step)
        if not is_narrow:
            _wide_pass(source, step, to, to_step, count, reach, weight)
        elif reach:
            _narrow_pass(source, step, to, to_step, count, reach, weight)
        else:
            _thin_pass(source, step, to, to_step, count, reach, weight)
        source, step = to, to_step


@kernel
def box_blur(
    source: int,
    y_step: int,
    plane_step: int,
    width: int,
    height: int,
    channels: int,
    out: int,
    x_radius: float,
    y_radius: float,
    passes: int,
    scratch: int,
) -> None:
    """Do `ImageFilter.BoxBlur`, `passes` times across and then as many times down.

    `scratch` has `4 * (width + 128) * (height + 128)` bytes.
    """
    across, down = _box(_f(x_radius)), _box(_f(y_radius))
    line = (width + WIDE - 1) & -WIDE
    strip = (scratch + 63) & -64
    blurred, halfway = strip + WIDE * line, strip + 2 * WIDE * line
    free = halfway + line * max(height, WIDE)
    for channel in range(channels):
        at, step = source + channel * plane_step, y_step
        if height < WIDE:
            for y in range(height):
                copy_bytes(halfway + y * line, at + y * step, width)
            at, step = halfway, line
        # Only sums down the columns vectorise, so the passes across work on transposed strips.
        for top in range(0, height, WIDE):
            y = max(0, min(top, height - WIDE))
            for x in range(0, width, NARROW):
                rows_to_strip(at + y * step + x, step, strip + x * WIDE)
            _box_passes(strip, _int(WIDE), blurred, _int(WIDE), width, across, passes, free)
            for x in range(0, width, NARROW):
                strip_to_rows(blurred + x * WIDE, halfway + y * line + x, line)
        # From right to left, because the last strip runs over into the first.
        for x in range(line - WIDE, -1, -WIDE):
            to = out + channel * width * height + x
            _box_passes(halfway + x, line, to, width, height, down, passes, free)


@helper
def _box_radius(deviation: Any) -> float:
    """Return the radius of the box whose passes have this deviation, in Pillow's precisions."""
    variance, one = deviation * deviation / _f(_GAUSSIAN_PASSES), _f(1)
    whole = _f(np.floor((_f(math.sqrt(12.0 * variance + 1.0)) - 1.0) / 2.0))
    excess = (_f(2) * whole + one) * (whole * (whole + one) - _f(3) * variance)
    return float(whole + excess / (_f(6) * (variance - (whole + one) * (whole + one))))


@kernel
def gaussian_blur(
    source: int,
    y_step: int,
    plane_step: int,
    width: int,
    height: int,
    channels: int,
    out: int,
    x_radius: float,
    y_radius: float,
    scratch: int,
) -> None:
    """Do `ImageFilter.GaussianBlur`, with the scratch of `box_blur`."""
    x, y = np.float64(_box_radius(_f(x_radius))), np.float64(_box_radius(_f(y_radius)))
    passes = _int(_GAUSSIAN_PASSES)
    box_blur(source, y_step, plane_step, width, height, channels, out, x, y, passes, scratch)


@inlined
def _weigh_nine(corner: Value, y_step: Value, count: Value, *rest: Value) -> None:
    """Filter `count` pixels of a row. `corner` is the address above and left of the first."""
    out, weights, offset = rest
    lanes, factors = 16, [(weights + 4 * n).load(FLOAT) for n in range(9)]
    with loop(count, lanes) as x:
        total = offset.to(FLOAT) + 0.5
        for row in range(3):
            at = corner + y_step * (2 - row) + x
            left, middle, right = (
                (at + n).load(BYTE, lanes).to(FLOAT) * factors[3 * row + n] for n in range(3)
            )
            total = total + (left + middle + right)
        (out + x).store(total.clipped())


@kernel
def filter3(
    source: int,
    y_step: int,
    plane_step: int,
    width: int,
    height: int,
    channels: int,
    out: int,
    weights: int,
    offset: float,
) -> None:
    """Do a 3×3 `ImageFilter.Kernel`, which leaves the border as it is.

    `weights` is the address of nine float32 in the order of `filterargs`. Each is the float32
    quotient `np.float32(weight) / np.float32(scale)`.
    """
    runs, length = height - 2, width - 2
    if y_step == width:
        runs, length = 1, width * (height - 2) - 2
    for channel in range(channels):
        at, to = source + channel * plane_step, out + channel * width * height
        for y in range(runs):
            _weigh_nine(at + y * y_step, y_step, length, to + (y + 1) * width + 1, weights, offset)
        for y in range(height):
            if y == 0 or y == height - 1:
                copy_bytes(to + y * width, at + y * y_step, width)
            else:
                row, result = bytes_at(at + y * y_step), bytes_at(to + y * width)
                result[0], result[width - 1] = row[0], row[width - 1]
