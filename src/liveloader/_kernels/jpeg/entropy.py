"""Reading the coefficients of blocks from unstuffed data, or only skipping over them."""

from __future__ import annotations

import numpy as np

from ..jit import helper
from .huffman import (
    ADVANCE,
    BIAS,
    BITS,
    END_OF_BLOCK,
    FIRST_ADVANCE,
    FIRST_BIAS,
    FIRST_SHIFT,
    SPARE,
    look_up_slowly,
)
from .idct import BLOCK_SIZE, PLACES
from .instructions import read8, read16, read64, read_bits, shift_right, write16

# Each block of an MCU is described by these addresses.
DC_TABLE, AC_TABLE, PREDICTION = 0, 8, 16
DESCRIPTION_SIZE = 64
DC_WIDTH = 7
OVERRUN = 320
"""The bytes past the end of the data that may be read before its end is noticed."""

# Whatever lies past a block's end goes to the place of its DC coefficient, which is written last.
_PLACES = np.array(PLACES + [0] * 192, np.uint8)


@helper
def read_blocks(
    data: int, position: int, limit: int, first: int, last: int, count: int, width: int, out: int
) -> int:
    """Read `count` blocks into the zeros at `out`, or skip them if that is 0.

    Their descriptions cycle from `first` to `last`. Return the new bit position, or -1 if the data
    is damaged or passes the bit `limit`.
    """
    description, shift = first, 64 - width
    window = following = read_bits(data, position)
    for _ in range(count):
        table = read64(description + DC_TABLE)
        entry = table + 8 * shift_right(following, 64 - DC_WIDTH)
        if read8(entry + BITS) == 0:
            entry = table + SPARE
            if not look_up_slowly(table, window):
                return -1
        bits, prediction = read8(entry + BITS), read64(description + PREDICTION)
        dc = read16(prediction) + shift_right(window, -bits) + read16(entry + BIAS)
        write16(prediction, dc)
        table, k = read64(description + AC_TABLE), 0
        while True:
            # The last window still holds the next index, so the lookup need not wait for a load.
            entry = table + 8 * shift_right(window << bits, shift)
            position += bits
            window = read_bits(data, position)
            bits = read8(entry + BITS)
            if bits == 0:
                entry = table + SPARE
                if not look_up_slowly(table, window):
                    return -1
                bits = read8(entry + BITS)
            before, k = k, k + read8(entry + ADVANCE)
            if out:
                value = shift_right(window, read8(entry + FIRST_SHIFT)) + read16(entry + FIRST_BIAS)
                write16(out + _PLACES[before + read8(entry + FIRST_ADVANCE)], value)
                write16(out + _PLACES[k], shift_right(window, -bits) + read16(entry + BIAS))
            if k >= 63:
                break
        before += read8(entry + FIRST_ADVANCE)
        if before >= 63:  # a second symbol would belong to the next block
            bits, k = 64 - read8(entry + FIRST_SHIFT), before
        position += bits
        if position > limit or 63 < k < END_OF_BLOCK:
            return -1
        following, window = window << bits, read_bits(data, position)
        if out:
            write16(out, dc)
            out += BLOCK_SIZE
        description = first if description == last else description + DESCRIPTION_SIZE
    return position
