"""The resample kernel: antialiased resizing, across and then down, in fixed point.

Only sums down the columns vectorise, so the pass across works on transposed strips of rows.
"""

from __future__ import annotations

from .._types import Array
from .addresses import NARROW, WIDE, ints_at, rows_to_strip, strip_to_rows, weigh_rows
from .codes import ADDRESS, CHANNELS, HEIGHT, WIDTH, Y_STEP
from .jit import helper, kernel
from .simd import copy_bytes, prefetch_address
from .taps import write_taps


@helper
def _rounded_up(size: int) -> int:
    return (size + 63) & -64


@helper
def _across(
    source: Array, out: int, out_step: int, size: int, kind: int, library: int, free: int
) -> None:
    """Resample across. `out` has room for at least `WIDE` rows, and `free` is spare scratch."""
    at, step, height, channels = source[ADDRESS], source[Y_STEP], source[HEIGHT], source[CHANNELS]
    line = source[WIDTH] * channels
    strip, result = free, free + WIDE * _rounded_up(line)
    starts_at = result + WIDE * out_step
    if height < WIDE:
        for y in range(height):
            copy_bytes(starts_at + y * line, at + y * step, line)
        at, step, height, starts_at = starts_at, line, WIDE, starts_at + WIDE * _rounded_up(line)
    length = source[WIDTH]
    count, bits = write_taps(length, size, kind, library, 0, size, 0, length, starts_at)
    starts, weights = ints_at(starts_at), starts_at + 4 * size
    for rows in range(0, height, WIDE):
        y = min(rows, height - WIDE)  # the last ones overlap those before them
        for i in range(0, line, NARROW):
            rows_to_strip(at + y * step + i, step, strip + i * WIDE)
        # Meanwhile the next rows are asked for from memory, a line of the cache at a time.
        ahead, offset, lines = at + (y + WIDE) * step, 0, WIDE * (line // 64 + 2) // size + 1
        for x in range(size):
            for _ in range(lines if y + WIDE < height else 0):
                prefetch_address(ahead + offset)
                offset += 64
                if offset >= line + 64:
                    ahead, offset = ahead + step, 0
            for channel in range(channels):
                first = strip + (starts[x] * channels + channel) * WIDE
                to = result + (x * channels + channel) * WIDE
                weigh_rows(first, channels * WIDE, to, weights + 4 * count * x, count, bits)
        for i in range(0, size * channels, NARROW):
            strip_to_rows(result + i * WIDE, out + y * out_step + i, out_step)


@helper
def _down(
    source: int, step: int, height: int, target: Array, kind: int, library: int, starts_at: int
) -> None:
    size, line, starts = target[HEIGHT], target[Y_STEP], ints_at(starts_at)
    if size == height:
        for y in range(size):
            copy_bytes(target[ADDRESS] + y * line, source + y * step, line)
        return
    count, bits = write_taps(height, size, kind, library, 0, size, 0, height, starts_at)
    for y in range(size):
        at, to = source + starts[y] * step, target[ADDRESS] + y * line
        for i in range(0, line, WIDE):  # what spills over is written again later, or is slack
            weigh_rows(at + i, step, to + i, starts_at + 4 * (size + count * y), count, bits)


@kernel
def run(sources: Array, targets: Array, parameters: Array, scratch: int) -> None:
    """Resize each image. The parameters are the filter and the library."""
    for n in range(len(sources)):
        source, target = sources[n], targets[n]
        kind, library = int(parameters[n, 0]), int(parameters[n, 1])
        at, step = _rounded_up(scratch), _rounded_up(target[Y_STEP])
        free = at + max(source[HEIGHT], WIDE) * step
        if source[WIDTH] == target[WIDTH]:
            at, step = source[ADDRESS], source[Y_STEP]
        else:
            _across(source, at, step, target[WIDTH], kind, library, free)
        _down(at, step, source[HEIGHT], target, kind, library, free)
