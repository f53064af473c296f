"""Resizing a planar image along one axis, for only the outputs `begin:end` of `size`.

The source holds the inputs from `low` of `length`. Only sums down the columns vectorise, so the
pass across works on transposed strips of rows.
"""

from __future__ import annotations

from ..addresses import NARROW, WIDE, bytes_at, ints_at, rows_to_strip, strip_to_rows, weigh_rows
from ..codes import NEAREST
from ..jit import kernel
from ..simd import copy_bytes, prefetch_address
from ..taps import write_taps


@kernel
def resize_across(
    source: int, y_step: int, plane_step: int, width: int, height: int, channels: int, out: int,
    kind: int, library: int, length: int, low: int, size: int, begin: int, end: int, scratch: int,
) -> None:  # fmt: skip
    """Resize the rows. `scratch` holds two strips of each width, and then the taps."""
    outputs = end - begin
    strip = (scratch + 63) & -64
    result = strip + WIDE * (width + 64)
    spare = result + WIDE * (outputs + 64)
    starts_at = spare + WIDE * (max(width, outputs) + 64)
    taps, bits = write_taps(length, size, kind, library, begin, end, low, low + width, starts_at)
    starts, weights = ints_at(starts_at), starts_at + 4 * outputs
    is_short, is_narrow = height < WIDE, outputs < NARROW
    for channel in range(channels):
        plane, target = source + channel * plane_step, out + channel * outputs * height
        if kind == NEAREST:
            for y in range(height):
                row, picked = bytes_at(plane + y * y_step), bytes_at(target + y * outputs)
                for x in range(outputs):
                    picked[x] = row[starts[x]]
            continue
        for rows in range(0, height, WIDE):
            y = max(0, min(rows, height - WIDE))  # the last strip overlaps the one before it
            at, step, count = plane + y * y_step, y_step, min(WIDE, height)
            if is_short:
                for n in range(height):
                    copy_bytes(spare + n * width, at + n * y_step, width)
                at, step = spare, width
            for i in range(0, width, NARROW):
                rows_to_strip(at + i, step, strip + i * WIDE)
            # Meanwhile the next rows are asked for from memory, a line of the cache at a time.
            ahead = plane + plane_step if rows + WIDE >= height else plane + (y + WIDE) * y_step
            offset, lines = 0, WIDE * (width // 64 + 2) // outputs + 1
            for x in range(outputs):
                for _ in range(lines):
                    prefetch_address(ahead + offset)
                    offset += 64
                    if offset >= width + 64:
                        ahead, offset = ahead + y_step, 0
                first, own = strip + starts[x] * WIDE, weights + 4 * taps * x
                weigh_rows(first, WIDE, result + x * WIDE, own, taps, bits)
            at, step = target + y * outputs, outputs
            if is_short or is_narrow:
                at, step = spare, outputs + NARROW
            for columns in range(0, outputs, NARROW):
                i = max(0, min(columns, outputs - NARROW))
                strip_to_rows(result + i * WIDE, at + i, step)
            for n in range(count if is_short or is_narrow else 0):
                copy_bytes(target + (y + n) * outputs, spare + n * step, outputs)


@kernel
def resize_down(
    source: int, y_step: int, plane_step: int, width: int, height: int, channels: int, out: int,
    kind: int, library: int, length: int, low: int, size: int, begin: int, end: int, scratch: int,
) -> None:  # fmt: skip
    """Resize the columns. `scratch` holds the taps."""
    outputs, starts = end - begin, ints_at(scratch)
    taps, bits = write_taps(length, size, kind, library, begin, end, low, low + height, scratch)
    for channel in range(channels):
        for y in range(outputs):
            at, own = source + channel * plane_step + starts[y] * y_step, outputs + taps * y
            for i in range(0, width, WIDE):  # what spills over is written again later, or is slack
                weigh_rows(at + i, y_step, out + i, scratch + 4 * own, taps, bits)
            out += width
