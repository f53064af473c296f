"""The kernel that makes a contiguous, padded copy of an image in any layout."""

from __future__ import annotations

from .. import codes
from ..addresses import bytes_at, copy_reversed, doubles_at, signed_longs_at, split_pixels
from ..codes import ADDRESS, CHANNEL_STEP, CHANNELS, HEIGHT, WIDTH, X_STEP, Y_STEP
from ..jit import helper, kernel
from ..simd import VECTOR, copy_bytes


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
def _copy_row(
    to: int, plane: int, at: int, count: int, channels: int, x_step: int, channel_step: int
) -> None:
    """Copy `count` pixels into planes that are `plane` bytes apart."""
    if count >= VECTOR and channels == 3 and x_step == 3 and channel_step == 1:
        for pixels in range(0, count, VECTOR):
            x = min(pixels, count - VECTOR)  # the last vector overlaps the one before it
            split_pixels(at + 3 * x, to + x, plane)
        return
    for _ in range(channels):
        if x_step == 1:
            copy_bytes(to, at, count)
        elif x_step == -1 and count >= VECTOR:
            for pixels in range(0, count, VECTOR):
                x = min(pixels, count - VECTOR)
                copy_reversed(at - x - (VECTOR - 1), to + x)
        else:
            for x in range(count):
                bytes_at(to)[x] = bytes_at(at)[x * x_step]
        to, at = to + plane, at + channel_step


@kernel
def run(source_at: int, target_at: int, parameters_at: int, scratch: int) -> int:
    """Copy an image. Any parameters are the top and left padding, its mode, and the fills."""
    source, target = signed_longs_at(source_at), signed_longs_at(target_at)
    parameters, top, left, mode = doubles_at(parameters_at), 0, 0, codes.CONSTANT
    height, width, channels = source[HEIGHT], source[WIDTH], source[CHANNELS]
    x_step, channel_step = source[X_STEP], source[CHANNEL_STEP]
    first, line, rows, plane = target[ADDRESS], target[WIDTH], target[HEIGHT], target[CHANNEL_STEP]
    if parameters_at:
        top, left, mode = int(parameters[0]), int(parameters[1]), int(parameters[2])
        for channel in range(channels if mode == codes.CONSTANT else 0):
            out, fill = bytes_at(first + channel * plane), int(parameters[3 + channel])
            for i in range(plane):
                out[i] = fill
    elif source[Y_STEP] == width * x_step:  # the rows lie end to end
        height, width = 1, height * width
    for y in range(top, top + height) if mode == codes.CONSTANT else range(rows):
        at = source[ADDRESS] + _inside(y - top, height, mode) * source[Y_STEP]
        to = first + y * line
        _copy_row(to + left, plane, at, width, channels, x_step, channel_step)
        for beyond in range(0 if mode == codes.CONSTANT else line - width):
            x = beyond if beyond < left else beyond + width
            repeated = left + _inside(x - left, width, mode)
            for channel in range(channels):
                bytes_at(to + channel * plane)[x] = bytes_at(to + channel * plane)[repeated]
    return 1
