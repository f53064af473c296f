"""The kernel that makes contiguous, padded copies of images of any size and layout."""

from __future__ import annotations

from .._types import Array
from . import codes
from .addresses import bytes_at
from .codes import ADDRESS, CHANNEL_STEP, CHANNELS, HEIGHT, WIDTH, X_STEP, Y_STEP
from .jit import helper, kernel
from .simd import copy_bytes


@helper
def _inside(place: int, length: int, mode: int) -> int:
    """Return the pixel that padding repeats at `place`."""
    if 0 <= place < length:
        return place
    if mode == codes.EDGE or length == 1:
        return 0 if place < 0 else length - 1
    period = 2 * length - 2 * (mode == codes.REFLECT)
    place %= period
    return place if place < length else period - place - (mode != codes.REFLECT)


@helper
def _copy_pixels(
    to: int, at: int, count: int, channels: int, x_step: int, channel_step: int
) -> None:
    source, out = bytes_at(at), bytes_at(to)
    if x_step == channels and (channel_step == 1 or channels == 1):
        copy_bytes(to, at, count * channels)
    elif channels == 1:
        for i in range(count):
            out[i] = source[i * x_step]
    else:
        green, blue = bytes_at(at + channel_step), bytes_at(at + 2 * channel_step)
        if x_step == 1:  # planes, for which the compiler has vector instructions
            for i in range(count):
                out[3 * i], out[3 * i + 1], out[3 * i + 2] = source[i], green[i], blue[i]
        else:
            for i in range(count):
                j = i * x_step
                out[3 * i], out[3 * i + 1], out[3 * i + 2] = source[j], green[j], blue[j]


@kernel
def run(sources: Array, targets: Array, parameters: Array, scratch: int) -> None:
    """Copy each image. The parameters are the top and left padding, its mode, and the fills."""
    for n in range(len(sources)):
        top, left, mode = int(parameters[n, 0]), int(parameters[n, 1]), int(parameters[n, 2])
        height, width, channels = sources[n, HEIGHT], sources[n, WIDTH], sources[n, CHANNELS]
        x_step, channel_step = sources[n, X_STEP], sources[n, CHANNEL_STEP]
        first, line, rows = targets[n, ADDRESS], targets[n, Y_STEP], targets[n, HEIGHT]
        margin = targets[n, WIDTH] - width
        if mode == codes.CONSTANT and (margin or rows > height):
            for i in range(line):
                bytes_at(first)[i] = int(parameters[n, 3 + (i % 3 if channels == 3 else 0)])
            for y in range(1, rows):
                copy_bytes(first + y * line, first, line)
        for y in range(top, top + height) if mode == codes.CONSTANT else range(rows):
            at = sources[n, ADDRESS] + _inside(y - top, height, mode) * sources[n, Y_STEP]
            to = first + y * line
            _copy_pixels(to + left * channels, at, width, channels, x_step, channel_step)
            for beyond in range(0 if mode == codes.CONSTANT else margin):
                x = beyond if beyond < left else beyond + width
                repeated = bytes_at(to + (left + _inside(x - left, width, mode)) * channels)
                for channel in range(channels):
                    bytes_at(to)[x * channels + channel] = repeated[channel]
