"""Moving the pixels of a planar image, and converting to and from other layouts and types.

A source is its address, the step from row to row, and the step from plane to plane. `out` is
contiguous unless its steps are given. Both have `SLACK` bytes after them, except where noted.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..addresses import bytes_at, copy_reversed, floats_at, longs_at, shorts_at
from ..codes import TERM_LANES
from ..hashing import mix
from ..jit import helper, kernel
from ..simd import VECTOR, copy_bytes, fence
from .vectors import BYTE, FLOAT, Value, inlined

_LANES = 8
_BLOCK = 3 * VECTOR


@kernel
def to_planes(source: int, y_step: int, width: int, height: int, out: int) -> None:
    """Copy an image whose three channels are interleaved, and which needs no slack."""
    plane = width * height
    rows, length = (1, plane) if y_step == 3 * width else (height, width)
    for y in range(rows):
        row, to = bytes_at(source + y * y_step), out + y * width
        red, green, blue = bytes_at(to), bytes_at(to + plane), bytes_at(to + 2 * plane)
        for x in range(length):
            red[x], green[x], blue[x] = row[3 * x], row[3 * x + 1], row[3 * x + 2]


@kernel
def interleave(
    source: int, y_step: int, plane_step: int, width: int, height: int, channels: int, out: int
) -> None:
    """Put each pixel's channels side by side. `out` needs no slack."""
    rows, length = (1, width * height) if y_step == width else (height, width)
    for y in range(rows):
        at, row = source + y * y_step, bytes_at(out + y * width * channels)
        if channels == 1:
            copy_bytes(out + y * width, at, length)
            continue
        red, green, blue = bytes_at(at), bytes_at(at + plane_step), bytes_at(at + 2 * plane_step)
        for x in range(length):
            row[3 * x], row[3 * x + 1], row[3 * x + 2] = red[x], green[x], blue[x]


@kernel
def copy_into(
    source: int, y_step: int, plane_step: int, width: int, height: int, channels: int, out: int,
    out_y_step: int, out_plane_step: int,
) -> None:  # fmt: skip
    """Copy an image into a part of another. Neither needs slack."""
    for channel in range(channels):
        at, to = source + channel * plane_step, out + channel * out_plane_step
        for y in range(height):
            copy_bytes(to + y * out_y_step, at + y * y_step, width)


@kernel
def fill(plane: int, channels: int, out: int, colour: int) -> None:
    """Fill planes of `plane` bytes, each with its byte of `colour`, lowest first."""
    for channel in range(channels):
        row, value = bytes_at(out + channel * plane), np.uint8(colour >> 8 * channel)
        for x in range(plane):
            row[x] = value


@kernel
def mirror(
    source: int, y_step: int, plane_step: int, width: int, height: int, channels: int, out: int
) -> None:
    for channel in range(channels):
        for y in range(height):
            last = source + channel * plane_step + y * y_step + width - 1
            if width >= VECTOR:
                for columns in range(0, width, VECTOR):
                    x = min(columns, width - VECTOR)
                    copy_reversed(last - x - (VECTOR - 1), out + x)
            else:
                for x in range(width):
                    bytes_at(out)[x] = bytes_at(last - x)[0]
            out += width


@kernel
def transpose(
    source: int, y_step: int, plane_step: int, width: int, height: int, channels: int, out: int
) -> None:
    for channel in range(channels):
        for x in range(width):
            column, row = bytes_at(source + channel * plane_step + x), bytes_at(out)
            for y in range(height):
                row[y] = column[y * y_step]
            out += height


@helper
def _look_up(row: Any, length: int, out: Any, step: int, table: Any) -> None:
    for x in range(length):
        out[x * step] = table[row[x]]


@kernel
def convert(
    source: int, y_step: int, plane_step: int, width: int, height: int, channels: int, out: int,
    table: int, item_size: int, is_interleaved: int,
) -> None:  # fmt: skip
    """Look each value up among its channel's 256 items of 2 or 4 bytes. Nothing needs slack."""
    step = channels if is_interleaved else 1
    for n in range(channels * height):
        y, channel = divmod(n, channels) if is_interleaved else divmod(n, height)[::-1]
        row = bytes_at(source + channel * plane_step + y * y_step)
        to = out + item_size * (y * width * channels + channel if is_interleaved else n * width)
        own = table + 256 * item_size * channel
        if item_size == 2:
            _look_up(row, width, shorts_at(to), step, shorts_at(own))
        else:
            _look_up(row, width, floats_at(to), step, floats_at(own))


def _scaled(source: Value, terms: Value, lanes: int, item: Any) -> Value:
    high, low, mean, std = ((terms + 4 * TERM_LANES * n).load(FLOAT, lanes) for n in range(4))
    x = source.load(item, lanes)
    if item is BYTE:
        x = x.to(FLOAT).times_plus(high, x.to(FLOAT) * low)
    return (x - mean) / std


_scale_byte = inlined(lambda at, terms, out: out.store(_scaled(at, terms, 1, BYTE)))
_scale_bytes = inlined(lambda at, terms, out: out.store(_scaled(at, terms, _BLOCK, BYTE)))
_stream_bytes = inlined(lambda at, terms, out: out.stream(_scaled(at, terms, _BLOCK, BYTE)))
_scale_float = inlined(lambda at, terms, out: out.store(_scaled(at, terms, 1, FLOAT)))
_scale_floats = inlined(lambda at, terms, out: out.store(_scaled(at, terms, _BLOCK, FLOAT)))


@kernel
def scale(
    source: int, step: int, length: int, runs: int, out: int, terms: int, itemsize: int,
    streams: int,
) -> None:  # fmt: skip
    """Write `(x * (high + low) - mean) / std` as float32, for runs that need no slack.

    Each run has `TERM_LANES` of each term in turn, which repeat every three. A factor that is held
    in two floats rounds as a division by 255 does. It is for bytes: floats are taken as they are.
    """
    for run in range(runs):
        at, to, own = source + run * step, out + 4 * run * length, terms + 16 * TERM_LANES * run
        head = min(length, (-to & 63) // 4)
        stop = length - (length - head) % _BLOCK
        for x in range(head, stop, _BLOCK):
            if itemsize > 1:
                _scale_floats(at + 4 * x, own + 4 * (head % 3), to + 4 * x)
            elif streams:
                _stream_bytes(at + x, own + 4 * (head % 3), to + 4 * x)
            else:
                _scale_bytes(at + x, own + 4 * (head % 3), to + 4 * x)
        for n in range(head + length - stop):
            x = n if n < head else n - head + stop
            if itemsize > 1:
                _scale_float(at + 4 * x, own + 4 * (x % 3), to + 4 * x)
            else:
                _scale_byte(at + x, own + 4 * (x % 3), to + 4 * x)
    fence(out)


@kernel
def digest(data: int, size: int, out: int) -> None:
    """Write a hash of 64 bytes, which is ten times as quick as SHA-256. `data` needs no slack."""
    lanes, words, whole = longs_at(out), longs_at(data), size // (8 * _LANES) * _LANES
    for lane in range(_LANES):
        lanes[lane] = size + lane
    for first in range(0, whole, _LANES):
        for lane in range(_LANES):
            lanes[lane] = mix(lanes[lane] ^ words[first + lane])
    for at in range(8 * whole, size):
        lanes[at % _LANES] = mix(lanes[at % _LANES] ^ np.uint64(bytes_at(data)[at]))
