"""Upsampling chroma with libjpeg's triangle filter, and converting YCbCr to planes of RGB."""

from __future__ import annotations

from typing import Any

from .instructions import I8, I16, Code, constant, inlined

STEP = 32
"""The pixels that each of these instructions writes."""


def _mixed(code: Code, near: Any, far: Any, offset: Any) -> Any:
    """Return 16 samples of the nearer row, times three, plus those of the farther."""
    rows = [code.convert("zext", code.load(I8, 16, row, offset), I16) for row in (near, far)]
    return code.add(code.mul(rows[0], 3), rows[1])


@inlined
def upsample_across(code: Code, near: Any, far: Any, reach: Any, biases: Any, to: Any) -> None:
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
def upsample_down(code: Code, near: Any, far: Any, bias: Any, to: Any) -> None:
    for offset in (0, 16):
        mixed = code.add(_mixed(code, near, far, offset), code.splat(bias, I16, 16))
        code.store(code.convert("trunc", code.lshr(mixed, 2), I8), to, offset)


def _write(code: Code, planes: list[Any], to: Any, plane: Any, count: Any) -> None:
    """Write the first `count` pixels only, since the next plane's first row is already there."""
    with code.builder.if_else(code.compare(count, ">=", STEP), likely=True) as (whole, part):
        with whole:
            for number, pixels in enumerate(planes):
                code.store(pixels, to, code.mul(plane, number))
        with part:
            is_new = code.compare(constant(I8, range(STEP)), "<", code.splat(count, I8, STEP))
            for number, pixels in enumerate(planes):
                old = code.load(I8, STEP, to, code.mul(plane, number))
                code.store(code.builder.select(is_new, pixels, old), to, code.mul(plane, number))


@inlined
def copy_grey(code: Code, luma: Any, to: Any) -> None:
    code.store(code.load(I8, STEP, luma), to)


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
def convert_colours(
    code: Code, luma: Any, blue: Any, red: Any, to: Any, plane: Any, count: Any
) -> None:
    """Write up to `STEP` pixels to each of three planes that are `plane` bytes apart."""
    samples = [code.load(I8, STEP, row) for row in (luma, blue, red)]
    zeros, halves = constant(I8, [0] * STEP), []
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
