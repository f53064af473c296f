"""The index family, for images of any size and layout: a contiguous copy, with padding."""

from __future__ import annotations

from .._types import Array
from .addresses import bytes_at
from .codes import (
    ADDRESS,
    CHANNEL_STEP,
    CHANNELS,
    CONSTANT,
    EDGE,
    HEIGHT,
    REFLECT,
    WIDTH,
    X_STEP,
    Y_STEP,
)
from .jit import helper, kernel
from .simd import copy_bytes


@helper
def _inside(place: int, length: int, mode: int) -> int:
    """The pixel that padding repeats at `place`, or -1 for the fill."""
    if 0 <= place < length:
        return place
    if mode == CONSTANT:
        return -1
    if mode == EDGE or length == 1:
        return 0 if place < 0 else length - 1
    period = 2 * length - 2 * (mode == REFLECT)
    place %= period
    return place if place < length else period - place - (mode != REFLECT)


@kernel
def run(sources: Array, targets: Array, parameters: Array, scratch: int) -> None:
    """The parameters are the padding above and to the left, its mode, and each channel's fill."""
    for n in range(len(sources)):
        top, left, mode = int(parameters[n, 0]), int(parameters[n, 1]), int(parameters[n, 2])
        width, channels = sources[n, WIDTH], sources[n, CHANNELS]
        x_step, channel_step = sources[n, X_STEP], sources[n, CHANNEL_STEP]
        for y in range(targets[n, HEIGHT]):
            from_y = _inside(y - top, sources[n, HEIGHT], mode)
            line = sources[n, ADDRESS] + from_y * sources[n, Y_STEP]
            to = targets[n, ADDRESS] + y * targets[n, Y_STEP]
            source, out, x = bytes_at(line), bytes_at(to), 0
            while x < targets[n, WIDTH]:
                if x == left and from_y >= 0:
                    if x_step == channels and (channel_step == 1 or channels == 1):
                        copy_bytes(to + x * channels, line, width * channels)
                    else:
                        for channel in range(channels):
                            for i in range(width):
                                value = source[i * x_step + channel * channel_step]
                                out[(x + i) * channels + channel] = value
                    x += width
                    continue
                from_x = _inside(x - left, width, mode)
                for channel in range(channels):
                    if from_y < 0 or from_x < 0:
                        out[x * channels + channel] = int(parameters[n, 3 + channel])
                    else:
                        out[x * channels + channel] = source[
                            from_x * x_step + channel * channel_step
                        ]
                x += 1
