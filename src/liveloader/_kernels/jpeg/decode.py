"""The decoder's two kernels. They take only integers, and need nothing of Numba's at run time."""

from __future__ import annotations

from ..jit import helper, kernel
from . import entropy, header, huffman, idct, pixels
from .instructions import on_stack, read8, read64, write64
from .markers import FIRST_RESTART, is_terminated, unstuff

# The scratch memory holds the header, these parts, the rows of samples, and the unstuffed data.
_PREDICTIONS = header.HEADER_SIZE
_DESCRIPTIONS = _PREDICTIONS + 64
_BLOCKS = _DESCRIPTIONS + 6 * entropy.DESCRIPTION_SIZE
_WEIGHTS = _BLOCKS + 2 * idct.BLOCK_SIZE
_QUANTISERS = _WEIGHTS + idct.WEIGHTS_SIZE
_NEEDS = _QUANTISERS + 3 * idct.QUANTISER_SIZE
_TABLES = _NEEDS + (1 << huffman.WIDEST) + 64
_SAMPLES = _TABLES + 6 * huffman.TABLE_SIZE + 64

_header_space = on_stack(header.HEADER_SIZE)


@kernel
def check_jpeg(data: int, size: int) -> int:
    """Return 0, or for a file that `decode_jpeg` takes and Pillow loads without an error:

    `scratch bytes << 34 | width << 18 | height << 2 | channels`.
    """
    parsed = _header_space()
    scan = header.parse_header(data, data + size, parsed)
    if scan == 0 or not is_terminated(scan, data + size):
        return 0
    width, height = read64(parsed + header.WIDTH), read64(parsed + header.HEIGHT)
    scratch = _SAMPLES + pixels.ROWS * pixels.row_size(width) + data + size - scan + entropy.OVERRUN
    if scratch >> 29:
        return 0
    return scratch << 34 | width << 18 | height << 2 | read64(parsed + header.CHANNELS)


@helper
def _prepare(scratch: int, width: int, step: int) -> int:
    """Build the tables, describe each block of an MCU, and return the last description."""
    idct.store_weights(scratch + _WEIGHTS)
    for at in range(_BLOCKS, _WEIGHTS, 8):
        write64(scratch + at, 0)
    across, down = read64(scratch + header.ACROSS), read64(scratch + header.DOWN)
    description, dc, ac, built = scratch + _DESCRIPTIONS, 0, 0, (0, 0)
    for number in range(read64(scratch + header.CHANNELS)):
        quantiser, own = scratch + _QUANTISERS + number * idct.QUANTISER_SIZE, scratch + 8 * number
        idct.store_quantiser(read64(own + header.QUANTISERS), quantiser)
        codes = read64(own + header.DC_CODES), read64(own + header.AC_CODES)
        if codes != built:
            dc = scratch + _TABLES + 2 * number * huffman.TABLE_SIZE
            ac, built = dc + huffman.TABLE_SIZE, codes
            # Numba would compile a second copy for a width that is a constant.
            huffman.build_table(codes[0], dc, min(width, entropy.DC_WIDTH), scratch + _NEEDS)
            huffman.build_table(codes[1], ac, width, scratch + _NEEDS)
            huffman.pair_symbols(ac, width, scratch + _NEEDS)
        for _ in range(across * down):
            write64(description + entropy.DC_TABLE, dc)
            write64(description + entropy.AC_TABLE, ac)
            write64(description + entropy.PREDICTION, own + _PREDICTIONS)
            write64(description + entropy.QUANTISER, quantiser)
            write64(description + entropy.MCU_WIDTH, 8 * across)
            write64(description + entropy.STRIDE, step)
            description += entropy.DESCRIPTION_SIZE
        across = down = 1
    return description - entropy.DESCRIPTION_SIZE


@helper
def _place_blocks(scratch: int, row: int, column: int, step: int) -> None:
    """Point the descriptions at the samples of an MCU."""
    across, down = read64(scratch + header.ACROSS), read64(scratch + header.DOWN)
    description = scratch + _DESCRIPTIONS
    for number in range(read64(scratch + header.CHANNELS)):
        for block in range(across * down):
            y = number * pixels.RING + 8 * ((row & 1) * down + (block >> across - 1))
            x = 8 * (column * across + (block & across - 1))
            write64(description + entropy.SAMPLES, scratch + _SAMPLES + y * step + x)
            description += entropy.DESCRIPTION_SIZE
        across = down = 1


@kernel
def decode_jpeg(
    data: int, size: int, left: int, top: int, width: int, height: int, out: int, scratch: int
) -> int:
    """Write a box of a file that passed `check_jpeg` to `out`, as planes of bytes.

    The 64 bytes after them must be writable too. Return 1, or 0 if the data is so irregular that
    only Pillow can say what becomes of it.
    """
    end = data + size
    at = header.parse_header(data, end, scratch)
    if at == 0 or min(left, top) < 0 or min(width, height) < 1:
        return 0
    full_width, full_height = read64(scratch + header.WIDTH), read64(scratch + header.HEIGHT)
    if width > full_width - left or height > full_height - top:
        return 0

    # Upsampling reads one pixel beyond the box, in each direction that is subsampled.
    wide, tall = read64(scratch + header.ACROSS) - 1, read64(scratch + header.DOWN) - 1
    columns = (full_width - 1 >> 3 + wide) + 1
    first_column, first_row = max(left - wide, 0) >> 3 + wide, max(top - tall, 0) >> 3 + tall
    end_column = (min(left + width + wide, full_width) - 1 >> 3 + wide) + 1
    last_row = min(top + height + tall, full_height) - 1 >> 3 + tall

    # A wider table decodes faster, and takes longer to build.
    lookup = entropy.DC_WIDTH
    while lookup < huffman.WIDEST and 8 << lookup < end - at:
        lookup += 1
    step = pixels.row_size(full_width)
    first, last = scratch + _DESCRIPTIONS, _prepare(scratch, lookup, step)
    blocks = (last - first) // entropy.DESCRIPTION_SIZE + 1
    samples = scratch + _SAMPLES
    unstuffed = samples + pixels.ROWS * step
    interval = read64(scratch + header.RESTART_INTERVAL) or 1 << 32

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
            to, stop = scratch + _BLOCKS, end_column
            _place_blocks(scratch, row, column, step)
        count = min(stop - column, remaining)
        if to or count < remaining:  # else a restart comes before anything that is needed
            position = entropy.read_blocks(
                unstuffed, position, limit, first, last, count * blocks, lookup, to
            )
        if position < 0:
            return 0
        column, remaining = column + count, remaining - count
        if to and column == end_column:
            if wide:
                pixels.repeat_edges(scratch, samples, row)
            ready = top + height if row == last_row else (row + 1 << 3 + tall) - tall
            to = out + (y - top) * width
            pixels.write_rows(scratch, samples, y, ready, left, width, to, width * height)
            if row == last_row:
                return 1
            y = max(y, ready)
        if column == columns:
            row, column = row + 1, 0
