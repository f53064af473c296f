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
from .idct import BLOCK_SIZE, PLACES, fill_block, transform_block
from .instructions import rarely, read8, read16, read64, read_bits, shift_right, write16, write64

# Each block of an MCU has a description: the addresses of its tables, of its component's last DC
# coefficient and of its next samples, and how far apart its MCUs and its rows of samples are.
DC_TABLE, AC_TABLE, PREDICTION, QUANTISER, SAMPLES, MCU_WIDTH, STRIDE = range(0, 56, 8)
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
    """Turn `count` blocks into samples, or skip them if `out` is 0.

    Otherwise `out` is a block of zeros, followed by the weights of the inverse DCT.
    Their descriptions cycle from `first` to `last`. Return the new bit position, or -1 if the data
    is damaged or passes the bit `limit`.
    """
    description, shift = first, 64 - width
    window = read_bits(data, position) >> 32 << 32 | shift_right(read_bits(data, position + 32), 32)
    for _ in range(count):
        table = read64(description + DC_TABLE)
        index = shift_right(window, 64 - DC_WIDTH)
        bits = read8(table + BITS + index)
        if rarely(bits == 0):
            index, bits = SPARE, look_up_slowly(table, window)
            if bits == 0:
                return -1
        prediction = read64(description + PREDICTION)
        dc = read16(prediction) + shift_right(window, -bits) + read16(table + BIAS + 2 * index)
        write16(prediction, dc)
        table, k = read64(description + AC_TABLE), 0
        while True:
            # The next index is taken before the window is refilled, so as not to wait for that.
            index = shift_right(window << bits, shift)
            window = window << bits | shift_right(read_bits(data + 8, position), -bits)
            position += bits
            bits = read8(table + BITS + index)
            if rarely(bits == 0):
                index, bits = SPARE, look_up_slowly(table, window)
                if bits == 0:
                    return -1
            before = k + read8(table + FIRST_ADVANCE + index)
            k += read8(table + ADVANCE + index)
            if out:
                value = shift_right(window, read8(table + FIRST_SHIFT + index))
                write16(out + _PLACES[before], value + read16(table + FIRST_BIAS + 2 * index))
                value = shift_right(window, -bits)
                write16(out + _PLACES[k], value + read16(table + BIAS + 2 * index))
            if k >= 63:
                break
        if before >= 63:  # a second symbol would belong to the next block
            bits, k = 64 - read8(table + FIRST_SHIFT + index), before
        window = window << bits | shift_right(read_bits(data + 8, position), -bits)
        position += bits
        if rarely(position > limit or 63 < k < END_OF_BLOCK):
            return -1
        if out:
            write16(out, dc)
            to, quantiser = read64(description + SAMPLES), read64(description + QUANTISER)
            write64(description + SAMPLES, to + read64(description + MCU_WIDTH))
            stride = read64(description + STRIDE)
            if k == END_OF_BLOCK:
                if rarely(fill_block(dc, read16(quantiser), to, stride)):
                    return -1
            elif rarely(transform_block(out, quantiser, out + BLOCK_SIZE, to, stride)):
                return -1
        description = first if description == last else description + DESCRIPTION_SIZE
    return position
