"""The warp kernel: each output pixel is read from where a 3×3 matrix puts its centre."""

from __future__ import annotations

import math

from .._types import Array
from .addresses import bytes_at
from .codes import ADDRESS, BICUBIC, CHANNELS, HEIGHT, NEAREST, PILLOW, WIDTH, Y_STEP
from .jit import helper, kernel

_FILTER, _LIBRARY, _IS_MASKED, _FILL = range(8, 12)
"""The parameters after the first eight entries of the matrix, whose last is 1."""


@helper
def _curve(before: float, first: float, second: float, after: float, t: float, kind: int) -> float:
    if kind != BICUBIC:
        return first + (second - first) * t
    bend, twist = 2 * (before - first) + second - after, first - before - second + after
    return first + t * (second - before + t * (bend + t * twist))


@helper
def _along(line_at: int, left: int, t: float, width: int, channels: int, kind: int) -> float:
    line, last = bytes_at(line_at), width - 1
    first, second = line[max(left, 0) * channels], line[min(left + 1, last) * channels]
    before, after = line[max(left - 1, 0) * channels], line[min(left + 2, last) * channels]
    return _curve(float(before), float(first), float(second), float(after), t, kind)


@helper
def _sample(
    at: int, step: int, height: int, width: int, channels: int, x: float, y: float, kind: int
) -> float:
    """Interpolate at a point within a pixel of the image, whose edge is repeated."""
    left, top, last = math.floor(x), math.floor(y), height - 1
    first = _along(at + max(top, 0) * step, left, x - left, width, channels, kind)
    second = _along(at + min(top + 1, last) * step, left, x - left, width, channels, kind)
    before = after = 0.0
    if kind == BICUBIC:
        before = _along(at + max(top - 1, 0) * step, left, x - left, width, channels, kind)
        after = _along(at + min(top + 2, last) * step, left, x - left, width, channels, kind)
    return _curve(before, first, second, after, y - top, kind)


@kernel
def run(sources: Array, targets: Array, parameters: Array, scratch: int) -> None:
    for n in range(len(sources)):
        p = parameters[n]
        at, step, channels = sources[n, ADDRESS], sources[n, Y_STEP], sources[n, CHANNELS]
        height, width, kind = sources[n, HEIGHT], sources[n, WIDTH], int(p[_FILTER])
        # torch fades into zeros over the half pixel on each side of the edge. Pillow cuts there.
        fades = p[_LIBRARY] != PILLOW and kind != NEAREST
        margin = 0.5 * fades
        source, out, to = bytes_at(at), bytes_at(targets[n, ADDRESS]), 0
        xx, xy, x0, yx, yy, y0, wx, wy = p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]
        for row in range(height):
            for column in range(width):
                u, v = column + 0.5, row + 0.5
                x, y = xx * u + xy * v + x0, yx * u + yy * v + y0
                if wx != 0 or wy != 0:
                    x, y = x / (wx * u + wy * v + 1), y / (wx * u + wy * v + 1)
                if not (-margin <= x < width + margin and -margin <= y < height + margin):
                    for channel in range(channels):
                        out[to + channel] = int(p[_FILL + channel])
                elif kind == NEAREST:
                    pixel = int(y) * step + int(x) * channels
                    out[to] = source[pixel]
                    if channels == 3:
                        out[to + 1], out[to + 2] = source[pixel + 1], source[pixel + 2]
                else:
                    cover = min(1.0, x + 0.5, width + 0.5 - x) * min(1.0, y + 0.5, height + 0.5 - y)
                    for channel in range(channels):
                        value = _sample(
                            at + channel, step, height, width, channels, x - 0.5, y - 0.5, kind
                        )
                        if fades:
                            value *= cover
                            if p[_IS_MASKED]:
                                value = value * cover + (1 - cover) * p[_FILL + channel]
                        out[to + channel] = int(min(max(value + margin, 0.0), 255.0))
                to += channels
