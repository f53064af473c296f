"""The colour kernel. Its arithmetic is in the widths that give Pillow's bytes exactly."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import codes
from ..addresses import bytes_at, doubles_at, ints_at, signed_longs_at
from ..codes import ADDRESS, CHANNEL_STEP, CHANNELS, HEIGHT, PILLOW, WIDTH, Y_STEP
from ..jit import as_helper, helper, kernel
from ..planar.colour import histogram, point, shift_hue
from ..simd import copy_bytes

_histogram, _point, _shift_hue = as_helper(histogram), as_helper(point), as_helper(shift_hue)
_f: Any = np.float32
_i: Any = np.int32
_b: Any = np.uint8


@helper
def _blend(base: Any, value: Any, factor: Any) -> Any:
    return _i(min(max(base + factor * (_f(value) - base), _f(0)), _f(255)))


@helper
def _grey(red: Any, green: Any, blue: Any, library: int) -> Any:
    of_pillow = _i(_i(_i(red) * 19595) + _i(_i(green) * 38470) + _i(_i(blue) * 7471) + 0x8000) >> 16
    of_torch = _i(_f(0.2989) * _f(red) + _f(0.587) * _f(green) + _f(0.114) * _f(blue))
    return _i(of_pillow) if library == PILLOW else of_torch


@helper
def _planes(at: int, pixels: int) -> Any:
    return bytes_at(at), bytes_at(at + pixels), bytes_at(at + 2 * pixels)


@helper
def _mean_grey(at: int, pixels: int, channels: int, library: int) -> Any:
    (red, green, blue), total = _planes(at, pixels), 0
    if channels == 3:
        for i in range(pixels):
            total += _grey(red[i], green[i], blue[i], library)
    else:
        for i in range(pixels):
            total += red[i]
    return _f(int(total / pixels + 0.5) if library == PILLOW else total / pixels)


@helper
def _change_levels(at: int, count: int, code: int, value: float) -> None:
    """Posterize, solarize or invert."""
    image = bytes_at(at)
    if code == codes.POSTERIZE:
        mask = _b(-(1 << (8 - min(max(int(value), 0), 8))))
        for i in range(count):
            image[i] &= mask
    elif code == codes.SOLARIZE_ADD:
        added = np.int16(min(int(value), 255))
        for i in range(count):
            raised = min(np.int16(image[i] + added), np.int16(255))
            image[i] = _b(raised) if image[i] < _b(128) else image[i]
    elif code == codes.INVERT or value <= 255:
        least = _b(0 if code == codes.INVERT else np.ceil(max(value, 0.0)))
        for i in range(count):
            image[i] = _b(~image[i]) if image[i] >= least else image[i]


@helper
def _stretching_table(table_at: int, plane_at: int, pixels: int) -> None:
    table, plane, lowest, highest = bytes_at(table_at), bytes_at(plane_at), _b(255), _b(0)
    for i in range(pixels):
        lowest, highest = min(lowest, plane[i]), max(highest, plane[i])
    low, spread = _i(lowest), _i(highest) - _i(lowest)
    scale = 255.0 / spread if spread else 1.0
    for level in range(256):
        table[level] = min(max(int(level * scale + -low * scale), 0), 255) if spread else level


@helper
def _equalising_table(table_at: int, counts_at: int, pixels: int) -> None:
    table, counts, highest = bytes_at(table_at), ints_at(counts_at), 255
    while not counts[highest]:
        highest -= 1
    step = (pixels - counts[highest]) // 255
    below = step // 2
    for level in range(256):
        table[level] = min(below // step, 255) if step else level
        below += counts[level]


@helper
def _spread(at: int, pixels: int, channels: int, code: int, scratch: int) -> None:
    """Apply autocontrast, or equalise."""
    counts_at = scratch + 256 * channels
    if code == codes.EQUALIZE:
        _histogram(at, pixels, pixels, pixels, 1, channels, counts_at)
    for channel in range(channels):
        if code == codes.EQUALIZE:
            _equalising_table(scratch + 256 * channel, counts_at + 1024 * channel, pixels)
        else:
            _stretching_table(scratch + 256 * channel, at + channel * pixels, pixels)
    _point(at, pixels, pixels, pixels, 1, channels, at, scratch)


@helper
def _saturate(at: int, pixels: int, factor: Any, library: int) -> None:
    reds, greens, blues = _planes(at, pixels)
    for i in range(pixels):
        red, green, blue = reds[i], greens[i], blues[i]
        grey = _f(_grey(red, green, blue, library))
        reds[i] = _blend(grey, red, factor)
        greens[i] = _blend(grey, green, factor)
        blues[i] = _blend(grey, blue, factor)


@helper
def _turn_hue(at: int, pixels: int, turn: float) -> None:
    """Shift the hue as torch does, which holds hue and saturation as floats on the way."""
    reds, greens, blues = _planes(at, pixels)
    for i in range(pixels):
        red, green, blue = _f(reds[i]), _f(greens[i]), _f(blues[i])
        top = max(red, green, blue)
        spread = top - min(red, green, blue)
        divisor = max(spread, _f(1))
        rising = green if red == top else blue if green == top else red
        falling = blue if red == top else red if green == top else green
        corner = 0.0 if red == top else 2.0 if green == top else 4.0
        hue = _f(corner + (top - falling) / divisor - (top - rising) / divisor) / 6.0 + 1.0
        hue, saturation = _f(hue - np.floor(hue)) * 1.0, spread / max(top, _f(1)) * 1.0
        hue = (hue + turn - np.floor(hue + turn)) * 6.0
        scale = top * (255.999 / 255)  # torch scales by just under 256, and truncates
        reds[i] = _i(scale * (1 - saturation * _depth(hue + 5)))
        greens[i] = _i(scale * (1 - saturation * _depth(hue + 5 - 2)))
        blues[i] = _i(scale * (1 - saturation * _depth(hue + 5 - 4)))


@helper
def _depth(sector: float) -> float:
    """Return the share of the saturation by which a channel lies below the highest."""
    sector = sector - 6 if sector >= 6 else sector
    return min(max(min(sector, 4 - sector), 0.0), 1.0)


@helper
def _sharpen(at: int, height: int, width: int, factor: Any, copy_at: int) -> None:
    """Blend a plane with a 3×3 mean whose centre counts five times, apart from its border."""
    copy_bytes(copy_at, at, height * width)
    above, here = bytes_at(copy_at), bytes_at(copy_at + width)
    below, out = bytes_at(copy_at + 2 * width), bytes_at(at + width)
    # One loop crosses all rows, and the first and last columns are put back afterwards.
    for i in range(1, (height - 2) * width - 1):
        total = 4 * np.uint16(here[i])
        for j in (i - 1, i, i + 1):
            total += above[j] + here[j] + below[j]
        out[i] = _blend(_f(_i(_f(np.uint16(total)) / _f(13) + _f(0.5))), here[i], factor)
    for start in range(0, (height - 2) * width, width):
        out[start], out[start + width - 1] = here[start], here[start + width - 1]


@kernel
def run(source_at: int, target_at: int, parameters_at: int, scratch: int) -> int:
    """Adjust an image. The parameters are the library, a count, and pairs of code and value."""
    source, parameters = signed_longs_at(source_at), doubles_at(parameters_at)
    at, library = signed_longs_at(target_at)[ADDRESS], int(parameters[0])
    height, width, channels = source[HEIGHT], source[WIDTH], source[CHANNELS]
    pixels, image = height * width, bytes_at(at)
    rows, length = (1, pixels) if source[Y_STEP] == width else (height, width)
    for channel in range(channels):
        plane = source[ADDRESS] + channel * source[CHANNEL_STEP]
        for y in range(rows):
            copy_bytes(at + channel * pixels + y * width, plane + y * source[Y_STEP], length)
    for number in range(int(parameters[1])):
        code, value = int(parameters[2 + 2 * number]), parameters[3 + 2 * number]
        if code == codes.BRIGHTNESS or code == codes.CONTRAST:
            base = _mean_grey(at, pixels, channels, library) if code == codes.CONTRAST else _f(0)
            for i in range(channels * pixels):
                image[i] = _blend(base, image[i], _f(value))
        elif code == codes.AUTOCONTRAST or code == codes.EQUALIZE:
            _spread(at, pixels, channels, code, scratch)
        elif codes.INVERT <= code <= codes.SOLARIZE_ADD:
            _change_levels(at, channels * pixels, code, value)
        elif code == codes.SHARPNESS:
            for channel in range(channels):
                _sharpen(at + channel * pixels, height, width, _f(value), scratch)
        elif code == codes.SATURATION and channels == 3:
            _saturate(at, pixels, _f(value), library)
        elif code == codes.HUE and channels == 3 and library == PILLOW:
            _shift_hue(at, pixels, pixels, pixels, 1, at, int(value * 255))
        elif code == codes.HUE and channels == 3:
            _turn_hue(at, pixels, value)
    return 1
