"""The colour kernel. Its arithmetic is in the widths that give Pillow's bytes exactly."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._types import Array
from . import codes
from .addresses import bytes_at, ints_at
from .codes import ADDRESS, CHANNELS, HEIGHT, PILLOW, WIDTH, Y_STEP
from .jit import helper, kernel
from .simd import copy_bytes

_f: Any = np.float32
_i: Any = np.int32


@helper
def _blend(base: Any, value: Any, factor: Any) -> Any:
    return _i(min(max(base + factor * (_f(value) - base), _f(0)), _f(255)))


@helper
def _grey(red: Any, green: Any, blue: Any, library: int) -> Any:
    of_pillow = _i(_i(_i(red) * 19595) + _i(_i(green) * 38470) + _i(_i(blue) * 7471) + 0x8000) >> 16
    of_torch = _i(_f(0.2989) * _f(red) + _f(0.587) * _f(green) + _f(0.114) * _f(blue))
    return _i(of_pillow) if library == PILLOW else of_torch


@helper
def _mean_grey(at: int, pixels: int, channels: int, library: int) -> Any:
    image, total = bytes_at(at), 0
    if channels == 3:
        for i in range(pixels):
            total += _grey(image[3 * i], image[3 * i + 1], image[3 * i + 2], library)
    else:
        for i in range(pixels):
            total += image[i]
    return _f(int(total / pixels + 0.5) if library == PILLOW else total / pixels)


@helper
def _fixed_table(table_at: int, code: int, value: float) -> None:
    table = ints_at(table_at)
    for level in range(256):
        if code == codes.POSTERIZE:
            table[level] = level & -(1 << (8 - min(max(int(value), 0), 8)))
        elif code == codes.SOLARIZE_ADD:
            table[level] = min(255, level + int(value)) if level < 128 else level
        else:
            table[level] = 255 - level if code == codes.INVERT or level >= value else level


@helper
def _spreading_table(table_at: int, code: int, pixels: int) -> None:
    """Replace a channel's histogram by its autocontrast or equalising table."""
    table, lowest, highest = ints_at(table_at), 0, 255
    while not table[lowest]:
        lowest += 1
    while not table[highest]:
        highest -= 1
    step, scale = (pixels - table[highest]) // 255, 255.0 / max(1, highest - lowest)
    below = step // 2
    for level in range(256):
        count, result = table[level], level
        if code == codes.AUTOCONTRAST and highest > lowest:
            result = int(level * scale + -lowest * scale)
        elif code == codes.EQUALIZE and step:
            result = below // step
        table[level] = min(max(result, 0), 255)
        below += count


@helper
def _look_up(at: int, pixels: int, channels: int, code: int, value: float, table_at: int) -> None:
    table = ints_at(table_at)
    for channel in range(channels):
        image = bytes_at(at + channel)
        if code >= codes.AUTOCONTRAST:
            for level in range(256):
                table[level] = 0
            for i in range(pixels):
                table[image[i * channels]] += 1
            _spreading_table(table_at, code, pixels)
        elif not channel:
            _fixed_table(table_at, code, value)
        for i in range(pixels):
            image[i * channels] = table[image[i * channels]]


@helper
def _saturate(at: int, pixels: int, factor: Any, library: int) -> None:
    image = bytes_at(at)
    for i in range(pixels):
        red, green, blue = image[3 * i], image[3 * i + 1], image[3 * i + 2]
        grey = _f(_grey(red, green, blue, library))
        image[3 * i] = _blend(grey, red, factor)
        image[3 * i + 1] = _blend(grey, green, factor)
        image[3 * i + 2] = _blend(grey, blue, factor)


@helper
def _turn_hue(at: int, pixels: int, turn: float, library: int) -> None:
    # Pillow holds hue and saturation as bytes on the way, and torch as floats.
    image, shift, coarse = bytes_at(at), _i(turn * 255), library == PILLOW
    for i in range(pixels):
        red, green, blue = _f(image[3 * i]), _f(image[3 * i + 1]), _f(image[3 * i + 2])
        top = max(red, green, blue)
        spread = top - min(red, green, blue)
        divisor = max(spread, _f(1))
        rising = green if red == top else blue if green == top else red
        falling = blue if red == top else red if green == top else green
        corner = 0.0 if red == top else 2.0 if green == top else 4.0
        hue = _f(corner + (top - falling) / divisor - (top - rising) / divisor) / 6.0 + 1.0
        hue, saturation = _f(hue - np.floor(hue)) * 1.0, spread / max(top, _f(1)) * 1.0
        if coarse:
            hue = _i((_i(hue * 255.0) + shift) & 255) * 6.0 / 255.0
            saturation = _i(saturation * 255.0) / 255.0
        else:
            hue = (hue + turn - np.floor(hue + turn)) * 6.0
        # Pillow rounds. torch scales by just under 256, and truncates.
        scale, half = (top * 1.0, 0.5) if coarse else (top * (255.999 / 255), 0.0)
        for channel in range(3):
            sector = hue + 5 - 2 * channel
            sector = sector - 6 if sector >= 6 else sector
            depth = min(max(min(sector, 4 - sector), 0.0), 1.0)
            image[3 * i + channel] = _i(scale * (1 - saturation * depth) + half)


@helper
def _sharpen(at: int, height: int, line: int, channels: int, factor: Any, copy_at: int) -> None:
    """Blend with a 3×3 mean whose centre counts five times, leaving the border as it is."""
    copy_bytes(copy_at, at, height * line)
    for y in range(1, height - 1):
        above, here = bytes_at(copy_at + (y - 1) * line), bytes_at(copy_at + y * line)
        below, out = bytes_at(copy_at + (y + 1) * line), bytes_at(at + y * line)
        for i in range(channels, line - channels):
            total = _f(4) * _f(here[i])
            for j in (i - channels, i, i + channels):
                total += _f(above[j]) + _f(here[j]) + _f(below[j])
            out[i] = _blend(_f(_i(total / _f(13) + _f(0.5))), here[i], factor)


@kernel
def run(sources: Array, targets: Array, parameters: Array, scratch: int) -> None:
    """Adjust each image. The parameters are the library, and then pairs of code and value."""
    for n in range(len(sources)):
        at, library = targets[n, ADDRESS], int(parameters[n, 0])
        height, line, channels = targets[n, HEIGHT], targets[n, Y_STEP], targets[n, CHANNELS]
        pixels, image = height * targets[n, WIDTH], bytes_at(at)
        for y in range(height):
            copy_bytes(at + y * line, sources[n, ADDRESS] + y * sources[n, Y_STEP], line)
        for place in range(1, parameters.shape[1], 2):
            code, value = int(parameters[n, place]), parameters[n, place + 1]
            if code == codes.BRIGHTNESS or code == codes.CONTRAST:
                base = (
                    _mean_grey(at, pixels, channels, library) if code == codes.CONTRAST else _f(0)
                )
                for i in range(height * line):
                    image[i] = _blend(base, image[i], _f(value))
            elif codes.IDENTITY < code <= codes.EQUALIZE:
                _look_up(at, pixels, channels, code, value, scratch)
            elif code == codes.SHARPNESS:
                _sharpen(at, height, line, channels, _f(value), scratch)
            elif code == codes.SATURATION and channels == 3:
                _saturate(at, pixels, _f(value), library)
            elif code == codes.HUE and channels == 3:
                _turn_hue(at, pixels, value, library)
