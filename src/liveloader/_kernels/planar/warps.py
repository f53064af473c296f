"""The kernel of `Image.transform`, which reads each pixel from where a matrix puts its centre."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..addresses import doubles_at
from ..jit import helper, kernel
from .vectors import BYTE, DOUBLE, INT, LONG, Value, Variable, inlined, loop, when

_NEAREST, _BILINEAR = 0, 2
_LANES, _NEAREST_LANES = 8, 16


class _WarpRow(NamedTuple):
    """What every loop over an output row is given. `room` is what is left of the plane."""

    source: Value
    y_step: Value
    plane_step: Value
    width: Value
    height: Value
    channels: Value
    colour: Value
    offsets: Value
    out_width: Value
    out_step: Value
    out: Value
    room: Value

    def offset(self, left: Value, top: Value) -> Value:
        return top.to(LONG) * self.y_step.to(INT).to(LONG) + left.to(LONG)

    def fill(self, channel: Value) -> Value:
        return (self.colour >> channel * 8).to(BYTE)

    def write(self, channel: Value, column: Value, levels: Value) -> None:
        place = self.out + channel * self.out_step + column
        place.store_planes([levels], self.out_step, self.room - column)


def _gather(base: Value, offsets: Value, item: object, lanes: int = _LANES) -> Value:
    """Read an item at `base` plus each of the int64 that lie at `offsets`."""
    return Value.joined([(base + (offsets + 8 * n).load(LONG)).load(item) for n in range(lanes)])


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


def _interpolation(
    curve: Callable[[Sequence[Value], Value], Value], taps: range
) -> Callable[..., int]:
    """Return the loop that interpolates a row at the places `xs` and `ys`, by `curve`."""
    own = taps.index(0)

    def interpolate(job: _WarpRow, column: Value, x: Value, y: Value, is_outside: Value) -> None:
        (left, across), (top, down) = _split(x, job.width), _split(y, job.height)
        columns = [(left + tap).at_least(0).at_most(job.width.to(INT) - 1) for tap in taps]
        # One 32-bit read holds all the taps of a row, also where the edge is repeated.
        shifts = [(each - columns[0]) * 8 for each in columns]
        # Shears and translations meet the centres along one axis, where one tap is enough.
        is_between_columns, is_between_rows = (~across.equals(0)).any(), (~down.equals(0)).any()
        others = [number for number in range(len(taps)) if number != own]

        def locate(number: int) -> None:
            row = (top + taps[number]).at_least(0).at_most(job.height.to(INT) - 1)
            (job.offsets + 8 * _LANES * number).store(job.offset(columns[0], row))

        def along(plane: Value, number: int) -> Value:
            words = _gather(plane, job.offsets + 8 * _LANES * number, INT)
            levels = [(words >> shift) & 255 for shift in shifts]
            result = Variable(levels[own].to(DOUBLE))
            with when(is_between_columns):
                result.set(curve(levels, across))
            return result.get()

        locate(own)
        with when(is_between_rows):
            for number in others:
                locate(number)
        with loop(job.channels) as channel:
            plane = job.source + channel * job.plane_step
            value = Variable(along(plane, own))
            with when(is_between_rows):
                rows = [along(plane, number) for number in others]
                value.set(curve([*rows[:own], value.get(), *rows[own:]], down))
            job.write(channel, column, is_outside.choose(job.fill(channel), value.get().clipped()))

    def emit(fields: list[Value], xs: Value, ys: Value) -> None:
        job = _WarpRow(*fields)
        with loop(job.out_width, _LANES) as column:
            x, y = ((at + column * 8).load(DOUBLE, _LANES) for at in (xs, ys))
            # As in Pillow, a NaN is not outside, and gives black.
            is_outside = (
                (x < 0) | (x >= job.width.to(DOUBLE)) | (y < 0) | (y >= job.height.to(DOUBLE))
            )
            is_any_inside = (~is_outside).any()
            with when(is_any_inside):
                interpolate(job, column, x, y, is_outside)
            with when(~is_any_inside), loop(job.channels) as channel:
                job.write(channel, column, job.fill(channel).repeated(_LANES))

    return inlined(emit)


_bilinear, _bicubic = _interpolation(_linear, range(2)), _interpolation(_cubic, range(-1, 3))


@inlined
def _nearest(fields: list[Value], lefts: Value, tops: Value) -> None:
    """Fill a row with the pixels whose columns and rows are the int32 at `lefts` and `tops`."""
    job = _WarpRow(*fields)
    with loop(job.out_width, _NEAREST_LANES) as column:
        left, top = ((at + column * 4).load(INT, _NEAREST_LANES) for at in (lefts, tops))
        first_left, first_top = ((at + column * 4).load(INT) for at in (lefts, tops))
        is_inside = (
            (left >= 0) & (left < job.width.to(INT)) & (top >= 0) & (top < job.height.to(INT))
        )
        # In a translation or a shear across, the pixels lie side by side.
        is_in_line = left.equals(first_left.counting(_NEAREST_LANES)) & top.equals(first_top)
        is_run = ~(~(is_inside & is_in_line)).any()
        with when(is_run), loop(job.channels) as channel:
            row = job.source + channel * job.plane_step + first_top.to(LONG) * job.y_step
            job.write(channel, column, (row + first_left.to(LONG)).load(BYTE, _NEAREST_LANES))
        with when(~is_run):
            job.offsets.store(job.offset(is_inside.choose(left, 0), is_inside.choose(top, 0)))
            with loop(job.channels) as channel:
                plane = job.source + channel * job.plane_step
                levels = _gather(plane, job.offsets, BYTE, _NEAREST_LANES)
                job.write(channel, column, is_inside.choose(levels, job.fill(channel)))


@inlined
def _round_down(places: Value, count: Value, pixels: Value) -> None:
    """Write the int32 pixel that holds each place, or one outside any image."""
    with loop(count, _LANES) as column:
        place = (places + column * 8).load(DOUBLE, _LANES).at_least(-1).at_most(2**31 - 1)
        (pixels + column * 4).store(place.floor().to(INT))


@inlined
def _step_fixed(start: Value, step: Value, count: Value, pixels: Value) -> None:
    """Write the int32 pixels along a line, whose terms are exact in 16.16 fixed point."""
    start, step = ((each * 65536).to(LONG).to(INT) for each in (start, step))
    places = Variable(start + start.like(0).counting(_LANES) * step)
    with loop(count, _LANES) as column:
        (pixels + column * 4).store(places.get().shifted_with_sign(16))
        places.set(places.get() + step * _LANES)


@inlined
def _repeat(pixel: Value, count: Value, pixels: Value) -> None:
    with loop(count, _LANES) as column:
        (pixels + column * 4).store(pixel.to(INT).repeated(_LANES))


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


@helper
def _fixed(number: float) -> float:
    """Round to 16.16 fixed point."""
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
    # Four rows of offsets, then the places of an output row as doubles, and then as int32.
    offsets, padded = (scratch + 63) & -64, (out_width + _NEAREST_LANES - 1) & -_NEAREST_LANES
    xs = offsets + 4 * 8 * _LANES
    ys, lefts, tops = xs + 8 * padded, xs + 16 * padded, xs + 20 * padded
    # For the nearest pixel of an affine map Pillow adds up steps, and so their errors. It does so
    # in fixed point where the corners fit that, unless the map only scales.
    is_stepped = resample == _NEAREST and not is_perspective
    is_scaling = is_stepped and xy == 0 and yx == 0
    is_fixed = is_stepped and not is_scaling
    for corner in range(4):
        u, v = (corner & 1) * out_width, (corner >> 1) * out_height
        is_fixed &= abs(u * xx + v * xy + x0) < 32768.0 and abs(u * yx + v * yy + y0) < 32768.0
    x, y = x0 + xy * 0.5 + xx * 0.5, y0 + yy * 0.5 + yx * 0.5
    if is_fixed:
        x, y = _fixed(x0 + xx * 0.5 + xy * 0.5), _fixed(y0 + yx * 0.5 + yy * 0.5)
        xx, xy, yx, yy = _fixed(xx), _fixed(xy), _fixed(yx), _fixed(yy)
    image, pixels = (source, y_step, plane_step, width, height, channels), out_width * out_height
    for row in range(out_height):
        if is_fixed:
            _step_fixed(x, xx, out_width, lefts)
            _step_fixed(y, yx, out_width, tops)
        elif is_scaling and row:
            _repeat(int(y) if 0 <= y < height else -1, out_width, tops)
        else:
            if is_stepped:
                next_x, next_y = x, y
                for column in range(out_width):
                    doubles_at(xs)[column], doubles_at(ys)[column] = next_x, next_y
                    next_x, next_y = next_x + xx, next_y + yx
            else:
                _project(matrix, is_perspective, row, out_width, xs, ys)
            if resample == _NEAREST:
                _round_down(xs, 2 * padded, lefts)  # and `ys` to `tops`
        x, y, done = x + xy, y + yy, row * out_width
        job = (*image, colour, offsets, out_width, pixels, out + done, pixels - done)
        if resample == _NEAREST:
            _nearest(job, lefts, tops)
        elif resample == _BILINEAR:
            _bilinear(job, xs, ys)
        else:
            _bicubic(job, xs, ys)
