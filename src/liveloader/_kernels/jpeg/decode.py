"""The decoder's two kernels. They take only integers, and need nothing of Numba's at run time."""

from __future__ import annotations

from ..jit import helper, kernel
from .entropy import (
    AC_TABLE,
    DC_TABLE,
    DC_WIDTH,
    DESCRIPTION_SIZE,
    OVERRUN,
    PREDICTION,
    read_blocks,
)
from .header import (
    AC_CODES,
    ACROSS,
    CHANNELS,
    DC_CODES,
    DOWN,
    HEADER_SIZE,
    HEIGHT,
    QUANTISERS,
    RESTART_INTERVAL,
    WIDTH,
    parse_header,
)
from .huffman import TABLE_SIZE, TABLE_START, WIDEST, build_table, pair_symbols
from .idct import (
    BLOCK_SIZE,
    QUANTISER_SIZE,
    WEIGHTS_SIZE,
    store_quantiser,
    store_weights,
    transform_block,
)
from .instructions import on_stack, read8, read64, write8, write64
from .markers import FIRST_RESTART, is_terminated, unstuff
from .pixels import STEP, convert_colours, copy_grey, upsample_across, upsample_down

_RUN = 4
"""The MCUs that are read and then transformed at once."""
_RING = 32
"""The rows of samples that each component keeps: two MCUs, since upsampling looks back a row."""
_ROWS = 3 * _RING + 2

# The scratch memory holds the header, these parts, `_ROWS` rows of samples, and the unstuffed data.
_PREDICTIONS = HEADER_SIZE
_DESCRIPTIONS = _PREDICTIONS + 64
_WEIGHTS = _DESCRIPTIONS + 6 * DESCRIPTION_SIZE
_QUANTISERS = _WEIGHTS + WEIGHTS_SIZE
_BLOCKS = _QUANTISERS + 3 * QUANTISER_SIZE
_NEEDS = _BLOCKS + 6 * _RUN * BLOCK_SIZE
_TABLES = _NEEDS + (1 << WIDEST)
_SAMPLES = _TABLES + 6 * TABLE_SIZE + 64

# A block's description also says how it is transformed and where its samples go.
_QUANTISER, _CORNER, _MCU_WIDTH, _MCU_SIZE = 24, 32, 40, 48
_header_space = on_stack(HEADER_SIZE)


@helper
def _row_size(width: int) -> int:
    """Return room for whole MCUs and a vector, in an odd number of cache lines to spread rows."""
    return (width + 16 + 2 * STEP + 63) & ~63 | 64


@kernel
def check_jpeg(data: int, size: int) -> int:
    """Return 0, or for a file that `decode_jpeg` takes and Pillow loads without an error:

    `scratch bytes << 34 | width << 18 | height << 2 | channels`.
    """
    header = _header_space()
    scan = parse_header(data, data + size, header)
    if scan == 0 or not is_terminated(scan, data + size):
        return 0
    width, height = read64(header + WIDTH), read64(header + HEIGHT)
    scratch = _SAMPLES + _ROWS * _row_size(width) + data + size - scan + OVERRUN
    if scratch >> 29:
        return 0
    return scratch << 34 | width << 18 | height << 2 | read64(header + CHANNELS)


@helper
def _prepare(scratch: int, width: int, step: int) -> int:
    """Build the tables, describe each block of an MCU, and return the last description."""
    store_weights(scratch + _WEIGHTS)
    for at in range(scratch + _BLOCKS, scratch + _NEEDS, 8):
        write64(at, 0)
    description, dc, ac = scratch + _DESCRIPTIONS, 0, 0
    for number in range(read64(scratch + CHANNELS)):
        quantiser, field = scratch + _QUANTISERS + number * QUANTISER_SIZE, scratch + 8 * number
        store_quantiser(read64(field + QUANTISERS), quantiser)
        codes = read64(field + DC_CODES), read64(field + AC_CODES)
        if number == 0 or codes != (read64(field + DC_CODES - 8), read64(field + AC_CODES - 8)):
            dc = scratch + _TABLES + 2 * number * TABLE_SIZE + TABLE_START
            ac = dc + TABLE_SIZE
            build_table(codes[0], dc, DC_WIDTH, scratch + _NEEDS)
            build_table(codes[1], ac, width, scratch + _NEEDS)
            pair_symbols(ac, width, scratch + _NEEDS)
        across, down = (1, 1) if number else (read64(scratch + ACROSS), read64(scratch + DOWN))
        for block in range(across * down):
            row = number * _RING + 8 * (block // across)
            write64(description + DC_TABLE, dc)
            write64(description + AC_TABLE, ac)
            write64(description + PREDICTION, field + _PREDICTIONS)
            write64(description + _QUANTISER, quantiser)
            write64(description + _CORNER, scratch + _SAMPLES + row * step + 8 * (block % across))
            write64(description + _MCU_WIDTH, 8 * across)
            write64(description + _MCU_SIZE, 8 * down * step)
            description += DESCRIPTION_SIZE
    return description - DESCRIPTION_SIZE


@helper
def _transform(scratch: int, last: int, row: int, column: int, count: int, step: int) -> int:
    """Turn `count` MCUs into samples. Return 0 unless something overflows."""
    block, overflow = scratch + _BLOCKS, 0
    description = scratch + _DESCRIPTIONS
    while count:
        to = read64(description + _CORNER) + column * read64(description + _MCU_WIDTH)
        to += (row & 1) * read64(description + _MCU_SIZE)
        quantiser = read64(description + _QUANTISER)
        overflow |= transform_block(block, quantiser, scratch + _WEIGHTS, to, step)
        block += BLOCK_SIZE
        if description == last:
            description, column, count = scratch + _DESCRIPTIONS, column + 1, count - 1
        else:
            description += DESCRIPTION_SIZE
    return overflow


@helper
def _upsample(scratch: int, ring: int, y: int, left: int, width: int, step: int, to: int) -> int:
    """Return the address of one chroma component for `width` pixels of a row, using `to`."""
    across, down = read64(scratch + ACROSS), read64(scratch + DOWN)
    columns = read64(scratch + WIDTH) + 1 >> 1
    is_narrow = across == 2 and columns <= 2  # libjpeg then only repeats samples
    row = other = y >> down - 1
    if down == 2 and not is_narrow:
        other = min(max(row - 1 + 2 * (y & 1), 0), read64(scratch + HEIGHT) - 1 >> 1)
    near, far = ring + (row & 15) * step, ring + (other & 15) * step
    if across == 2:
        biases, start = 0x0708 if down == 2 else 0x0804, left >> 1
        for x in range(0, width + (left & 1), STEP):
            at = start + (x >> 1)
            upsample_across(near + at, far + at, 0 if is_narrow else 1, biases, to + x)
        return to + (left & 1)
    if down == 1:
        return near + left
    for x in range(0, width, STEP):
        upsample_down(near + left + x, far + left + x, 1 + (y & 1), to + x)
    return to


@helper
def _write_rows(
    scratch: int, y: int, end: int, left: int, width: int, step: int, to: int, plane: int
) -> None:
    """Write the pixels of the rows from `y` to `end`."""
    samples = scratch + _SAMPLES
    while y < end:
        luma = samples + (y & 16 * read64(scratch + DOWN) - 1) * step + left
        if read64(scratch + CHANNELS) == 1:
            for x in range(0, width, STEP):
                copy_grey(luma + x, to + x)
        else:
            ring, line = samples + _RING * step, samples + 3 * _RING * step
            blue = _upsample(scratch, ring, y, left, width, step, line)
            red = _upsample(scratch, ring + _RING * step, y, left, width, step, line + step)
            for x in range(0, width, STEP):
                convert_colours(luma + x, blue + x, red + x, to + x, plane, width - x)
        y, to = y + 1, to + width


@helper
def _repeat_edges(scratch: int, row: int, step: int) -> None:
    """Give the first and the last chroma sample of each new row a neighbour equal to it."""
    last = read64(scratch + WIDTH) - 1 >> 1
    for line in range(16):
        at = scratch + _SAMPLES + (_RING * (1 + (line >> 3)) + 8 * (row & 1) + (line & 7)) * step
        write8(at - 1, read8(at))
        write8(at + last + 1, read8(at + last))


@kernel
def decode_jpeg(
    data: int, size: int, left: int, top: int, width: int, height: int, out: int, scratch: int
) -> int:
    """Write a box of a file that passed `check_jpeg` to `out`, as planes of bytes.

    The 64 bytes after them must be writable too. Return 1, or 0 if the data is so irregular that
    only Pillow can say what becomes of it.
    """
    end = data + size
    at = parse_header(data, end, scratch)
    if at == 0 or min(left, top) < 0 or min(width, height) < 1:
        return 0
    full_width, full_height = read64(scratch + WIDTH), read64(scratch + HEIGHT)
    if width > full_width - left or height > full_height - top:
        return 0

    # Upsampling reads one pixel beyond the box, in each direction that is subsampled.
    wide, tall = read64(scratch + ACROSS) - 1, read64(scratch + DOWN) - 1
    columns = (full_width - 1 >> 3 + wide) + 1
    first_column, first_row = max(left - wide, 0) >> 3 + wide, max(top - tall, 0) >> 3 + tall
    end_column = (min(left + width + wide, full_width) - 1 >> 3 + wide) + 1
    last_row = min(top + height + tall, full_height) - 1 >> 3 + tall

    # A wider table decodes faster, and takes longer to build.
    lookup = DC_WIDTH
    while lookup < WIDEST and 16 << lookup < end - at:
        lookup += 1
    step = _row_size(full_width)
    first, last = scratch + _DESCRIPTIONS, _prepare(scratch, lookup, step)
    blocks = (last - first) // DESCRIPTION_SIZE + 1
    unstuffed = scratch + _SAMPLES + _ROWS * step
    interval = read64(scratch + RESTART_INTERVAL) or 1 << 32

    row = column = position = limit = remaining = restarts = 0
    y = top
    while True:
        if remaining == 0:
            if row or column:
                if at + 1 >= end or read8(at + 1) != FIRST_RESTART + (restarts & 7):
                    return 0
                at, restarts = at + 2, restarts + 1
            at, limit = unstuff(at, end, unstuffed)
            position, remaining = 0, interval
            for number in range(3):
                write64(scratch + _PREDICTIONS + 8 * number, 0)
        to, stop = 0, columns
        if row >= first_row and column < first_column:
            stop = first_column
        elif row >= first_row and column < end_column:
            to, stop = scratch + _BLOCKS, min(column + _RUN, end_column)
        count = min(stop - column, remaining)
        if to or count < remaining:  # else a restart comes before anything that is needed
            position = read_blocks(
                unstuffed, position, limit, first, last, count * blocks, lookup, to
            )
        if position < 0 or (to and _transform(scratch, last, row, column, count, step)):
            return 0
        column, remaining = column + count, remaining - count
        if to and column == end_column:
            if wide:
                _repeat_edges(scratch, row, step)
            ready = top + height if row == last_row else (row + 1 << 3 + tall) - tall
            _write_rows(
                scratch, y, ready, left, width, step, out + (y - top) * width, width * height
            )
            if row == last_row:
                return 1
            y = max(y, ready)
        if column == columns:
            row, column = row + 1, 0
