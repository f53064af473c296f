"""The kernel of `Image.transform`, which reads each pixel from where a matrix puts its centre."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..addresses import doubles_at
from ..jit import helper, kernel
from .vectors import BYTE, DOUBLE, INT, LONG, Value, Variable, inlined, loop, when

_NEAREST, _BILINEAR = 0, 2
_LANES = 8


def _gather(base: Value, offsets: Value, item: object) -> Value:
    """Read an item at `base` plus each of the int64 that lie at `offsets`."""
    return Value.joined([(base + (offsets + 8 * n).load(LONG)).load(item) for n in range(_LANES)])


def _linear(taps: Sequence[Value], t: Value) -> Value:
    return taps[0].to(DOUBLE) + (taps[1] - taps[0]).to(DOUBLE) * t


def _cubic(taps: Sequence[Value], t: Value) -> Value:
    before, first, second, after = taps
    fall = before - first
    slope, bend, twist = (
        second - before,
        fall + fall + second - after,
        first - before - second + after,
    )
    return first.to(DOUBLE) + t * (slope.to(DOUBLE) + t * (bend.to(DOUBLE) + t * twist.to(DOUBLE)))


def _split(place: Value, size: Value) -> tuple[Value, Value]:
    """Return the pixel whose centre is at or before `place`, and the distance from that centre."""
    place = place - 0.5
    whole = place.at_least(-1).at_most(size.to(DOUBLE)).floor()
    return whole.to(INT), place - whole


def _is_outside(x: Value, y: Value, width: Value, height: Value) -> Value:
    return (x < 0) | (x >= width.to(DOUBLE)) | (y < 0) | (y >= height.to(DOUBLE))


def _interpolation(
    curve: Callable[[Sequence[Value], Value], Value], taps: range
) -> Callable[..., int]:
    """Return the loop that interpolates a row at the places `xs` and `ys`, by `curve`."""

    def emit(source: Value, y_step: Value, plane_step: Value, *rest: Value) -> None:
        width, height, channels, out, out_step, room, count, xs, ys, colour, offsets = rest
        with loop(count, _LANES) as column:
            x, y = ((at + column * 8).load(DOUBLE, _LANES) for at in (xs, ys))
            is_outside = _is_outside(x, y, width, height)
            (left, across), (top, down) = _split(x, width), _split(y, height)
            columns = [(left + tap).at_least(0).at_most(width.to(INT) - 1) for tap in taps]
            # One 32-bit read holds all the taps of a row, also where the edge is repeated.
            shifts = [(each - columns[0]) * 8 for each in columns]
            for number, tap in enumerate(taps):
                row = (top + tap).at_least(0).at_most(height.to(INT) - 1)
                starts = row.to(LONG) * y_step.to(INT).to(LONG) + columns[0].to(LONG)
                (offsets + 8 * _LANES * number).store(starts)
            # Shears and translations meet the centres along one axis, where one tap is enough.
            is_between_columns = (~across.equals(0)).any()
            is_between_rows = (~down.equals(0)).any()
            is_any_inside, own = (~is_outside).any(), taps.index(0)

            def along(plane: Value, number: int) -> Value:
                words = _gather(plane, offsets + 8 * _LANES * number, INT)
                levels = [(words >> shift) & 255 for shift in shifts]
                result = Variable(levels[own].to(DOUBLE))
                with when(is_between_columns):
                    result.set(curve(levels, across))
                return result.get()

            with loop(channels) as channel:
                plane, fill = source + channel * plane_step, (colour >> channel * 8).to(BYTE)
                result = Variable(fill.repeated(_LANES))
                with when(is_any_inside):
                    value = Variable(along(plane, own))
                    with when(is_between_rows):
                        rows = [
                            value.get() if n == own else along(plane, n) for n in range(len(taps))
                        ]
                        value.set(curve(rows, down))
                    result.set(is_outside.choose(fill, value.get().clipped()))
                (out + channel * out_step + column).store_planes(
                    [result.get()], out_step, room - column
                )

    return inlined(emit)


_bilinear, _bicubic = _interpolation(_linear, range(2)), _interpolation(_cubic, range(-1, 3))


@inlined
def _nearest(source: Value, y_step: Value, plane_step: Value, *rest: Value) -> None:
    width, height, channels, out, out_step, room, count, xs, ys, colour, offsets = rest
    with loop(count, _LANES) as column:
        x, y = ((at + column * 8).load(DOUBLE, _LANES) for at in (xs, ys))
        is_inside = (x >= 0) & (x < width.to(DOUBLE)) & (y >= 0) & (y < height.to(DOUBLE))
        left, top = (is_inside.choose(each, 0).to(INT).to(LONG) for each in (x, y))
        offsets.store(top * y_step.to(INT).to(LONG) + left)
        with loop(channels) as channel:
            levels = _gather(source + channel * plane_step, offsets, BYTE)
            levels = is_inside.choose(levels, (colour >> channel * 8).to(BYTE))
            (out + channel * out_step + column).store_planes([levels], out_step, room - column)


@inlined
def _project(matrix: Value, is_perspective: Value, row: Value, *rest: Value) -> None:
    """Write the place in the source of each centre in an output row."""
    count, xs, ys = rest
    xx, xy, x0, yx, yy, y0, wx, wy = ((matrix + 8 * n).load(DOUBLE) for n in range(8))
    v = row.to(DOUBLE) + 0.5
    with loop(count, _LANES) as column:
        u = (column.to(DOUBLE) + 0.5).counting(_LANES)
        x, y = Variable(xx * u + xy * v + x0), Variable(yx * u + yy * v + y0)
        with when(is_perspective > 0):
            depth = wx * u + wy * v + 1
            x.set(x.get() / depth)
            y.set(y.get() / depth)
        (xs + column * 8).store(x.get())
        (ys + column * 8).store(y.get())


@inlined
def _count_from(start: Value, step: Value, count: Value, out: Value) -> None:
    with loop(count, _LANES) as column:
        (out + column * 8).store(start + column.to(DOUBLE).counting(_LANES) * step)


@helper
def _fixed(number: float) -> float:
    """Round to 16.16 fixed point, in which the sums of doubles are exact."""
    return float(np.floor(number * 65536.0 + 0.5) / 65536.0)


@kernel
def warp(
    source: int,
    y_step: int,
    plane_step: int,
    width: int,
    height: int,
    channels: int,
    out: int,
    out_width: int,
    out_height: int,
    matrix: int,
    is_perspective: int,
    resample: int,
    colour: int,
    scratch: int,
) -> None:
    """Do `Image.transform` with `AFFINE` or `PERSPECTIVE`, and Pillow's filter 0, 2 or 3.

    `matrix` is the address of eight float64. The lowest byte of `colour` fills channel 0.
    `scratch` has `64 * (out_width + 64)` bytes.
    """
    m = doubles_at(matrix)
    xx, xy, x0, yx, yy, y0 = m[0], m[1], m[2], m[3], m[4], m[5]
    offsets = (scratch + 63) & -64
    xs = offsets + 32 * _LANES
    ys = xs + 8 * ((out_width + _LANES - 1) & -_LANES)
    # Pillow steps from pixel to pixel for the nearest of an affine map, and its errors add up.
    is_stepped = resample == _NEAREST and not is_perspective
    is_scaling, is_fixed = xy == 0 and yx == 0, True
    for corner in range(4):
        u, v = (corner & 1) * out_width, (corner >> 1) * out_height
        is_fixed &= abs(u * xx + v * xy + x0) < 32768.0 and abs(u * yx + v * yy + y0) < 32768.0
    if is_fixed and is_stepped and not is_scaling:
        x, y = _fixed(x0 + xx * 0.5 + xy * 0.5), _fixed(y0 + yx * 0.5 + yy * 0.5)
        xx, xy, yx, yy = _fixed(xx), _fixed(xy), _fixed(yx), _fixed(yy)
    else:
        x, y = x0 + xy * 0.5 + xx * 0.5, y0 + yy * 0.5 + yx * 0.5
    pixels = out_width * out_height
    for row in range(out_height):
        if not is_stepped:
            _project(matrix, is_perspective, row, out_width, xs, ys)
        elif is_scaling and row:
            _count_from(y, 0.0, out_width, ys)
        elif is_fixed and not is_scaling:
            _count_from(x, xx, out_width, xs)
            _count_from(y, yx, out_width, ys)
        else:
            next_x, next_y = x, y
            for column in range(out_width):
                doubles_at(xs)[column], doubles_at(ys)[column] = next_x, next_y
                next_x, next_y = next_x + xx, next_y + yx
        x, y = x + xy, y + yy
        to, room = out + row * out_width, pixels - row * out_width
        if resample == _NEAREST:
            _nearest(
                source,
                y_step,
                plane_step,
                width,
                height,
                channels,
                to,
                pixels,
                room,
                out_width,
                xs,
                ys,
                colour,
                offsets,
            )
        elif resample == _BILINEAR:
            _bilinear(
                source,
                y_step,
                plane_step,
                width,
                height,
                channels,
                to,
                pixels,
                room,
                out_width,
                xs,
                ys,
                colour,
                offsets,
            )
        else:
            _bicubic(
                source,
                y_step,
                plane_step,
                width,
                height,
                channels,
                to,
                pixels,
                room,
                out_width,
                xs,
                ys,
                colour,
                offsets,
            )
