"""The vector loops of warps: finding where an output row's pixels come from, and reading them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..jit import helper
from .vectors import BYTE, DOUBLE, INT, LONG, Value, Variable, inlined, loop, when

_LANES, _NEAREST_LANES = 8, 16


@helper
def working_memory(scratch: int, out_width: int) -> tuple[int, int, int, int, int, int]:
    """Divide `64 * (out_width + 64)` bytes, and return the padded width and each part's address.

    They are four rows of offsets, the `xs` and `ys` of a row as float64, and the same as int32.
    """
    offsets, padded = (scratch + 63) & -64, (out_width + _NEAREST_LANES - 1) & -_NEAREST_LANES
    xs = offsets + 4 * 8 * _LANES
    return padded, offsets, xs, xs + 8 * padded, xs + 16 * padded, xs + 20 * padded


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


def _faded(value: Value, cover: Value, channel: Value, blending: Value) -> Value:
    """Fade a value at the image's edge, and round it.

    At `blending` lie four float64: whether to fade into a fill and not into 0, and the fills.
    """
    value = value * cover
    fill = (blending + 8 + channel * 8).load(DOUBLE)
    filled = value * cover + (cover.like(1) - cover) * fill
    return (blending.load(DOUBLE).repeated(_LANES) > 0).choose(filled, value) + 0.5


def _cover(place: Value, size: Value) -> Value:
    """Return the share of a pixel, centred at `place`, that lies inside the image."""
    return (place + 0.5).at_most(size.to(DOUBLE) + 0.5 - place).at_most(1)


def _interpolation(
    curve: Callable[[Sequence[Value], Value], Value], taps: range, *, fades: bool = False
) -> Callable[..., int]:
    """Return the loop that interpolates a row at the places `xs` and `ys`, by `curve`.

    Pillow cuts at the image's edge. torch `fades` over the half pixel on each side of it.
    """
    own, margin = taps.index(0), 0.5 * fades

    def interpolate(
        job: _WarpRow, column: Value, x: Value, y: Value, is_outside: Value, *blending: Value
    ) -> None:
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
            if fades:
                cover = _cover(x, job.width) * _cover(y, job.height)
                value.set(_faded(value.get(), cover, channel, *blending))
            job.write(channel, column, is_outside.choose(job.fill(channel), value.get().clipped()))

    def emit(fields: list[Value], xs: Value, ys: Value, *blending: Value) -> None:
        job = _WarpRow(*fields)
        with loop(job.out_width, _LANES) as column:
            x, y = ((at + column * 8).load(DOUBLE, _LANES) for at in (xs, ys))
            # As in Pillow, a NaN is not outside, and gives black.
            right, bottom = (side.to(DOUBLE) + margin for side in (job.width, job.height))
            is_outside = (x < -margin) | (x >= right) | (y < -margin) | (y >= bottom)
            is_any_inside = (~is_outside).any()
            with when(is_any_inside):
                interpolate(job, column, x, y, is_outside, *blending)
            with when(~is_any_inside), loop(job.channels) as channel:
                job.write(channel, column, job.fill(channel).repeated(_LANES))

    return inlined(emit)


bilinear_row, bicubic_row = _interpolation(_linear, range(2)), _interpolation(_cubic, range(-1, 3))
fading_row = _interpolation(_linear, range(2), fades=True)


@inlined
def nearest_row(fields: list[Value], lefts: Value, tops: Value) -> None:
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
def round_down(places: Value, count: Value, pixels: Value) -> None:
    """Write the int32 pixel that holds each place, or one outside any image."""
    with loop(count, _LANES) as column:
        place = (places + column * 8).load(DOUBLE, _LANES).at_least(-1).at_most(2**31 - 1)
        (pixels + column * 4).store(place.floor().to(INT))


@inlined
def step_fixed(start: Value, step: Value, count: Value, pixels: Value) -> None:
    """Write the int32 pixels along a line, whose terms are exact in 16.16 fixed point."""
    start, step = ((each * 65536).to(LONG).to(INT) for each in (start, step))
    places = Variable(start + start.like(0).counting(_LANES) * step)
    with loop(count, _LANES) as column:
        (pixels + column * 4).store(places.get().shifted_with_sign(16))
        places.set(places.get() + step * _LANES)


@inlined
def repeat(pixel: Value, count: Value, pixels: Value) -> None:
    with loop(count, _LANES) as column:
        (pixels + column * 4).store(pixel.to(INT).repeated(_LANES))


@inlined
def project(matrix: Value, is_perspective: Value, row: Value, *rest: Value) -> None:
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
