"""The warp kernel: each output pixel is read from where a 3×3 matrix puts its centre."""

from __future__ import annotations

from ..addresses import doubles_at, signed_longs_at
from ..codes import ADDRESS, BICUBIC, CHANNEL_STEP, CHANNELS, HEIGHT, NEAREST, PILLOW, WIDTH, Y_STEP
from ..jit import kernel
from ..planar.warp_rows import (
    bicubic_row,
    bilinear_row,
    fading_row,
    nearest_row,
    project,
    round_down,
    working_memory,
)

_FILTER, _LIBRARY, _IS_MASKED, _FILL = range(8, 12)
"""The parameters after the first eight entries of the matrix, whose last is 1."""


@kernel
def run(source_at: int, target_at: int, parameters_at: int, scratch: int) -> int:
    source, out = signed_longs_at(source_at), signed_longs_at(target_at)[ADDRESS]
    height, width, p = source[HEIGHT], source[WIDTH], doubles_at(parameters_at)
    kind, is_perspective, pixels = int(p[_FILTER]), int(p[6] != 0 or p[7] != 0), height * width
    colour = int(p[_FILL]) | int(p[_FILL + 1]) << 8 | int(p[_FILL + 2]) << 16
    padded, offsets, xs, ys, lefts, tops = working_memory(scratch, width)
    image = source[ADDRESS], source[Y_STEP], source[CHANNEL_STEP], width, height, source[CHANNELS]
    for row in range(height):
        project(parameters_at, is_perspective, row, width, xs, ys)
        job = (*image, colour, offsets, width, pixels, out + row * width, pixels - row * width)
        if kind == NEAREST:
            round_down(xs, 2 * padded, lefts)  # and `ys` to `tops`
            nearest_row(job, lefts, tops)
        elif kind == BICUBIC:
            bicubic_row(job, xs, ys)
        elif p[_LIBRARY] == PILLOW:
            bilinear_row(job, xs, ys)
        else:
            fading_row(job, xs, ys, parameters_at + 8 * _IS_MASKED)
    return 1
