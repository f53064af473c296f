"""Kernels that treat each pixel by itself: grey, HSV, blends, tables and histograms."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from ..addresses import bytes_at, ints_at
from ..jit import kernel
from .vectors import BYTE, FLOAT, INT, LONG, SHORT, Value, Variable, inlined, loop

_LANES = 32


@contextlib.contextmanager
def _blocks(width: Value, height: Value, *y_steps: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over vectors of pixels, giving the row, the column and the pixels left in the row.

    Rows that lie end to end in every source count as one.
    """
    is_one_run = y_steps[0].equals(width) & y_steps[-1].equals(width)
    length = is_one_run.choose(width * height, width)
    with loop(is_one_run.choose(height.like(1), height)) as y, loop(length, _LANES) as x:
        yield y, x, length - x


def _planes(at: Value, plane_step: Value) -> list[Value]:
    return [(at + plane_step * channel).load(BYTE, _LANES) for channel in range(3)]


def _conversion(convert: Callable[..., Sequence[Value]]) -> Callable[..., int]:
    """Return the loop `(source, y_step, plane_step, width, height, out, *rest)` of `convert`."""

    def emit(source: Value, y_step: Value, plane_step: Value, *rest: Value) -> None:
        width, height, out, *parameters = rest
        with _blocks(width, height, y_step) as (y, x, _):
            planes = convert(*_planes(source + y * y_step + x, plane_step), *parameters)
            place, pixels = y * width + x, width * height
            (out + place).store_planes(planes, pixels, pixels - place)

    return inlined(emit)


def _luma(red: Value, green: Value, blue: Value) -> Value:
    """Return `(19595 * red + 38470 * green + 7471 * blue + 32768) >> 16`, in 16-bit lanes."""
    red, green, blue = red.to(SHORT), green.to(SHORT), blue.to(SHORT)
    # The weights' upper and lower bytes are summed apart. The lower ones are signed, so that
    # their sum stays within 117 * 255 of zero.
    lower = (green * 70 + blue * 47 - red * 117 + 0x8000) >> 8
    return ((red * 77 + green * 150 + blue * 29 + lower) >> 8).to(BYTE)


def _hsv(red: Value, green: Value, blue: Value) -> list[Value]:
    top, bottom = red.at_least(green).at_least(blue), red.at_most(green).at_most(blue)
    is_red, is_green = red.equals(top), green.equals(top)
    following = is_red.choose(green, is_green.choose(blue, red))
    corner = is_red.choose(top.like(0), is_green.choose(top.like(2), 4))
    # The hue, in sixths of a turn, is an odd number plus or minus this gap over the spread.
    gap = (top - (red + green + blue - top - bottom)).to(SHORT)
    is_before = following.equals(bottom)
    odd = is_before.choose((corner - 1).at_most(5), corner + 1)
    spread = (top - bottom).to(FLOAT)
    sixths = odd.to(FLOAT) + is_before.choose(gap, gap.like(0) - gap).to(FLOAT) / spread
    # A hue of a whole number of 255ths truncates by how these floats round. In the last sixth
    # Pillow passes through a double, and never falls short.
    sixths = (sixths > 5).choose(sixths + 2.0**-16, sixths)
    # Grey gives NaN, and so 0. Pure red gives a whole turn, and so 255 in place of 0.
    hue = (sixths / 6 * 255).at_least(0).to(INT).clipped()
    saturation = (spread * 255 / top.at_least(1).to(FLOAT)).to(INT).clipped()
    return [hue.equals(255).choose(hue.like(0), hue), saturation, top]


def _rgb(hue: Value, saturation: Value, top: Value) -> list[Value]:
    """Convert in integers, which Pillow's floats equal for every colour."""
    hue, saturation, value = hue.to(SHORT), saturation.to(SHORT), top.to(SHORT)
    # There are 85 steps in a sixth of a turn. The middle channel falls and rises by turns.
    third = hue.high_product(hue.like(772))
    within = hue * 2 - third * 170
    depth = (within - 85).at_least(within.like(85) - within) * saturation
    # Round `value * depth / 21675`: the estimate is right or one short, as the remainder tells.
    drop = ((depth * 3).high_product(value * 257) + 128) >> 8
    drop = drop + (depth * value - drop * 21675 > 10837).to(SHORT)
    middle = (value - drop).to(BYTE)
    bottom = (value - (value * saturation + 128).high_product(value.like(257))).to(BYTE)
    is_early = within < 85
    first, second = is_early.choose(top, middle), is_early.choose(middle, top)
    is_green, is_blue = third.to(BYTE).equals(1), third.to(BYTE).equals(2)
    turned = (first, bottom, second), (second, first, bottom), (bottom, second, first)
    return [is_green.choose(green, is_blue.choose(blue, red)) for red, green, blue in turned]


def _shifted(red: Value, green: Value, blue: Value, shift: Value) -> list[Value]:
    hue, saturation, value = _hsv(red, green, blue)
    return _rgb(hue + shift.to(BYTE), saturation, value)


_grey = _conversion(lambda red, green, blue: [_luma(red, green, blue)])
_to_hsv, _from_hsv, _shift_hue = _conversion(_hsv), _conversion(_rgb), _conversion(_shifted)


@kernel
def grey(source: int, y_step: int, plane_step: int, width: int, height: int, out: int) -> None:
    """Convert RGB to L."""
    _grey(source, y_step, plane_step, width, height, out)


@kernel
def to_hsv(source: int, y_step: int, plane_step: int, width: int, height: int, out: int) -> None:
    """Convert RGB to HSV."""
    _to_hsv(source, y_step, plane_step, width, height, out)


@kernel
def from_hsv(source: int, y_step: int, plane_step: int, width: int, height: int, out: int) -> None:
    """Convert HSV to RGB."""
    _from_hsv(source, y_step, plane_step, width, height, out)


@kernel
def shift_hue(
    source: int, y_step: int, plane_step: int, width: int, height: int, out: int, shift: int
) -> None:
    """Convert RGB to HSV, add `shift` to the hue modulo 256, and convert back."""
    _shift_hue(source, y_step, plane_step, width, height, out, shift)


@inlined
def _grey_sum(
    source: Value, y_step: Value, plane_step: Value, width: Value, height: Value
) -> Value:
    totals = Variable(width.like(0).repeated(_LANES // 8))
    with _blocks(width, height, y_step) as (y, x, left):
        levels = _luma(*_planes(source + y * y_step + x, plane_step))
        is_inside = left.like(0).to(BYTE).counting(_LANES) < left.at_most(_LANES).to(BYTE)
        pairs = is_inside.choose(levels, 0).view(SHORT)
        fours = ((pairs & 255) + (pairs >> 8)).view(INT)
        eights = ((fours & 0xFFFF) + (fours >> 16)).view(LONG)
        totals.set(totals.get() + (eights & 0xFFFFFFFF) + (eights >> 32))
    return totals.get().sum()


@kernel
def grey_sum(
    source: int, y_step: int, plane_step: int, width: int, height: int, channels: int
) -> int:
    """Return the sum of an image's L values."""
    # A level repeated in three channels converts to itself.
    return _grey_sum(source, y_step, plane_step if channels == 3 else 0, width, height)


def _blended(first: Value, second: Value, alpha: Value) -> Value:
    start = first.to(FLOAT)
    return (start + alpha.to(FLOAT) * (second.to(FLOAT) - start)).clipped()


@inlined
def _blend(source: Value, y_step: Value, other: Value, other_y_step: Value, *rest: Value) -> None:
    width, height, out, alpha = rest
    with _blocks(width, height, y_step, other_y_step) as (y, x, _):
        first = (source + y * y_step + x).load(BYTE, _LANES)
        second = (other + y * other_y_step + x).load(BYTE, _LANES)
        (out + y * width + x).store(_blended(first, second, alpha))


@kernel
def blend(
    source: int,
    y_step: int,
    plane_step: int,
    other: int,
    other_y_step: int,
    other_plane_step: int,
    width: int,
    height: int,
    channels: int,
    out: int,
    alpha: float,
) -> None:
    """Do `Image.blend(source, other, alpha)`."""
    for channel in range(channels):
        first, second = source + channel * plane_step, other + channel * other_plane_step
        plane = out + channel * width * height
        _blend(first, y_step, second, other_y_step, width, height, plane, alpha)


@inlined
def _blend_constant(
    source: Value, y_step: Value, width: Value, height: Value, *rest: Value
) -> None:
    out, level, alpha = rest
    with _blocks(width, height, y_step) as (y, x, _):
        second = (source + y * y_step + x).load(BYTE, _LANES)
        (out + y * width + x).store(_blended(level.to(BYTE), second, alpha))


@kernel
def blend_constant(
    source: int,
    y_step: int,
    plane_step: int,
    width: int,
    height: int,
    channels: int,
    out: int,
    colour: int,
    alpha: float,
) -> None:
    """Do `Image.blend(constant, source, alpha)`. The lowest byte of `colour` is channel 0."""
    for channel in range(channels):
        at, plane = source + channel * plane_step, out + channel * width * height
        _blend_constant(at, y_step, width, height, plane, colour >> 8 * channel, alpha)


@kernel
def point(
    source: int,
    y_step: int,
    plane_step: int,
    width: int,
    height: int,
    channels: int,
    out: int,
    table: int,
) -> None:
    """Look each value up in `table`, which has 256 bytes for each channel."""
    if y_step == width:
        width, height = width * height, 1
    for channel in range(channels):
        levels = bytes_at(table + 256 * channel)
        for y in range(height):
            row = bytes_at(source + channel * plane_step + y * y_step)
            result = bytes_at(out + (channel * height + y) * width)
            for x in range(width):
                result[x] = levels[row[x]]


@kernel
def histogram(
    source: int, y_step: int, plane_step: int, width: int, height: int, channels: int, out: int
) -> None:
    """Write 256 int32 counts for each channel."""
    if y_step == width:
        width, height = width * height, 1
    counts = ints_at(out)
    for level in range(256 * channels):
        counts[level] = 0
    for y in range(height):
        row = bytes_at(source + y * y_step)
        # The channels take turns, since a count must wait for its own last increment.
        for x in range(width):
            counts[row[x]] += 1
            if channels == 3:
                counts[256 + row[x + plane_step]] += 1
                counts[512 + row[x + 2 * plane_step]] += 1
