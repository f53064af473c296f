"""Upsampling chroma with libjpeg's triangle filter, and converting YCbCr to planes of RGB."""

from __future__ import annotations

from typing import Any

from ..jit import helper
from .header import ACROSS, CHANNELS, DOWN, HEIGHT, WIDTH
from .instructions import I8, I16, Code, constant, inlined, read8, read64, write8

RING = 32
"""The rows of samples that each component keeps: two MCUs, since upsampling looks back a row."""
ROWS = 3 * RING + 2
"""Those of all components, and one row for each upsampled one."""
_STEP = 32


@helper
def row_size(width: int) -> int:
    """Return room for whole MCUs and a vector, in an odd number of cache lines to spread rows."""
    return (width + 16 + 2 * _STEP + 63) & ~63 | 64


def _mixed(code: Code, near: Any, far: Any, offset: Any) -> Any:
    """Return 16 samples of the nearer row, times three, plus those of the farther."""
    rows = [code.convert("zext", code.load(I8, 16, row, offset), I16) for row in (near, far)]
    return code.add(code.mul(rows[0], 3), rows[1])


@inlined
def _upsample_across(code: Code, near: Any, far: Any, reach: Any, biases: Any, to: Any) -> None:
    """Mix two rows, and then each sample with the ones `reach` to its left and to its right.

    `biases` has the rounding of even pixels in its low byte, and that of odd pixels in the next.
    """
    middle = code.mul(_mixed(code, near, far, 0), 3)
    sides = (code.mul(reach, -1), code.and_(biases, 255)), (reach, code.lshr(biases, 8))
    even, odd = (
        code.add(code.add(middle, _mixed(code, near, far, offset)), code.splat(bias, I16, 16))
        for offset, bias in sides
    )
    code.store(code.or_(code.lshr(even, 4), code.shl(code.lshr(odd, 4), 8)), to)


@inlined
def _upsample_down(code: Code, near: Any, far: Any, bias: Any, to: Any) -> None:
    for offset in (0, 16):
        mixed = code.add(_mixed(code, near, far, offset), code.splat(bias, I16, 16))
        code.store(code.convert("trunc", code.lshr(mixed, 2), I8), to, offset)


def _write(code: Code, planes: list[Any], to: Any, plane: Any, count: Any) -> None:
    """Write the first `count` pixels only, since the next plane's first row is already there."""
    with code.builder.if_else(code.compare(count, ">=", _STEP), likely=True) as (whole, part):
        with whole:
            for number, pixels in enumerate(planes):
                code.store(pixels, to, code.mul(plane, number))
        with part:
            is_new = code.compare(constant(I8, range(_STEP)), "<", code.splat(count, I8, _STEP))
            for number, pixels in enumerate(planes):
                old = code.load(I8, _STEP, to, code.mul(plane, number))
                code.store(code.builder.select(is_new, pixels, old), to, code.mul(plane, number))


@inlined
def _copy_grey(code: Code, luma: Any, to: Any) -> None:
    code.store(code.load(I8, _STEP, luma), to)


def _interleaved(code: Code, first: Any, second: Any, half: int) -> Any:
    """Interleave a half of each 16 bytes of two vectors. `Code.pack` restores their order."""
    count = first.type.count
    starts = [start + half * count // 4 for start in (0, count // 2)]
    order = [start + n + side for start in starts for n in range(count // 4) for side in (0, count)]
    return code.pick(order, first, second)


def _scaled(code: Code, chroma: Any, factor: int) -> Any:
    """Return `(chroma * factor + 2**15) >> 16`, without leaving 16 bits."""
    return code.ashr(code.add(code.multiply_high("sext", code.shl(chroma, 1), factor), 1), 1)


@inlined
def _convert_colours(
    code: Code, luma: Any, blue: Any, red: Any, to: Any, plane: Any, count: Any
) -> None:
    """Write up to `_STEP` pixels to each of three planes that are `plane` bytes apart."""
    samples = [code.load(I8, _STEP, row) for row in (luma, blue, red)]
    zeros, halves = constant(I8, [0] * _STEP), []
    # libjpeg's factors, in units of 2**-16, less the whole numbers that do not fit 16 bits.
    to_green = constant(I16, (-22554, 65536 - 46802) * 8)
    for half in (0, 1):
        y, cb, cr = (code.view(_interleaved(code, row, zeros, half), I16) for row in samples)
        cb, cr = code.sub(cb, 128), code.sub(cr, 128)
        greens = [code.multiply_pairs(_interleaved(code, cb, cr, n), to_green) for n in (0, 1)]
        green = code.pack([code.ashr(code.add(g, 1 << 15), 16) for g in greens], -32768, 32767)
        differences = (
            code.add(_scaled(code, cr, 91881 - 65536), cr),
            code.sub(green, cr),
            code.add(_scaled(code, cb, 116130 - 2 * 65536), code.shl(cb, 1)),
        )
        halves.append([code.add(y, difference) for difference in differences])
    planes = [code.pack(two, 0, 255) for two in zip(*halves, strict=True)]
    _write(code, planes, to, plane, count)


@helper
def repeat_edges(header: int, samples: int, row: int) -> None:
    """Give the first and the last chroma sample in a row of MCUs a neighbour equal to it."""
    step, last = row_size(read64(header + WIDTH)), read64(header + WIDTH) - 1 >> 1
    for line in range(16):
        at = samples + (RING * (1 + (line >> 3)) + 8 * (row & 1) + (line & 7)) * step
        write8(at - 1, read8(at))
        write8(at + last + 1, read8(at + last))


@helper
def write_rows(
    header: int, samples: int, top: int, bottom: int, left: int, width: int, to: int, plane: int
) -> None:
    """Write rows of pixels to planes that are `plane` bytes apart."""
    wide, tall = read64(header + ACROSS) - 1, read64(header + DOWN) - 1
    step, last_row = row_size(read64(header + WIDTH)), read64(header + HEIGHT) - 1 >> tall
    reach = 0 if wide and read64(header + WIDTH) <= 4 else 1  # libjpeg then only repeats samples
    ring, is_grey = RING * step, read64(header + CHANNELS) == 1
    chroma, line = samples + ring + (left >> wide), samples + 3 * ring
    for y in range(top, bottom):
        luma = samples + (y & (16 << tall) - 1) * step + left
        other = min(max((y >> tall) + tall * reach * (2 * (y & 1) - 1), 0), last_row)
        near, far = chroma + (y >> tall & 15) * step, chroma + (other & 15) * step
        blue, red, x = near, near + ring, 0
        if wide or tall:
            blue, red = line + (left & wide), line + (left & wide) + step
            while x < width + (left & wide):
                at = x >> wide
                if wide:
                    biases = 0x0708 if tall else 0x0804
                    _upsample_across(near + at, far + at, reach, biases, line + x)
                    _upsample_across(
                        near + ring + at, far + ring + at, reach, biases, line + step + x
                    )
                else:
                    _upsample_down(near + x, far + x, 1 + (y & 1), blue + x)
                    _upsample_down(near + ring + x, far + ring + x, 1 + (y & 1), red + x)
                x += _STEP
        for x in range(0, width, _STEP):
            if is_grey:
                _copy_grey(luma + x, to + x)
            else:
                _convert_colours(luma + x, blue + x, red + x, to + x, plane, width - x)
        to += width
