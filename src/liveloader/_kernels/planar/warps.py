"""The kernel of `Image.transform`, which reads each pixel from where a matrix puts its centre."""

from __future__ import annotations

import numpy as np

from ..addresses import doubles_at
from ..jit import helper, kernel
from .warp_rows import (
    bicubic_row,
    bilinear_row,
    nearest_row,
    project,
    repeat,
    round_down,
    step_fixed,
    working_memory,
)

_NEAREST, _BILINEAR = 0, 2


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
    padded, offsets, xs, ys, lefts, tops = working_memory(scratch, out_width)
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
            step_fixed(x, xx, out_width, lefts)
            step_fixed(y, yx, out_width, tops)
        elif is_scaling and row:
            repeat(int(y) if 0 <= y < height else -1, out_width, tops)
        else:
            if is_stepped:
                next_x, next_y = x, y
                for column in range(out_width):
                    doubles_at(xs)[column], doubles_at(ys)[column] = next_x, next_y
                    next_x, next_y = next_x + xx, next_y + yx
            else:
                project(matrix, is_perspective, row, out_width, xs, ys)
            if resample == _NEAREST:
                round_down(xs, 2 * padded, lefts)  # and `ys` to `tops`
        x, y, done = x + xy, y + yy, row * out_width
        job = (*image, colour, offsets, out_width, pixels, out + done, pixels - done)
        if resample == _NEAREST:
            nearest_row(job, lefts, tops)
        elif resample == _BILINEAR:
            bilinear_row(job, xs, ys)
        else:
            bicubic_row(job, xs, ys)
