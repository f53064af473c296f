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
def _refill(data: int, position: int, window: int, used: int) -> tuple[int, int]:
    """Return a window from which `used` bits were shifted out, full again, and its position."""
    return window | shift_right(read_bits(data + 8, position), -used), position + used


@helper
def _look_up(table: int, index: int, window: int) -> tuple[int, int]:
    """Return the index and the bits of the entry that starts `window`."""
    bits = read8(table + BITS + index)
    if rarely(bits == 0):
        return SPARE, look_up_slowly(table, window)
    return index, bits


@helper
def _advance(table: int, index: int, window: int, bits: int, k: int, out: int) -> tuple[int, int]:
    """Return the numbers of an entry's two coefficients, and write them unless `out` is 0."""
    first, second = k + read8(table + FIRST_ADVANCE + index), k + read8(table + ADVANCE + index)
    if out:
        value = shift_right(window, read8(table + FIRST_SHIFT + index))
        write16(out + _PLACES[first], value + read16(table + FIRST_BIAS + 2 * index))
        value = shift_right(window, -bits)
        write16(out + _PLACES[second], value + read16(table + BIAS + 2 * index))
    return first, second


@helper
def read_blocks(
    data: int, position: int, limit: int, first: int, last: int, count: int, width: int, out: int
) -> int:
    """Turn `count` blocks into samples, or skip them if `out` is 0.

    Otherwise `out` is two blocks of zeros, followed by the weights of the inverse DCT.
    The blocks' descriptions cycle from `first` to `last`. Return the new bit position, or -1 if the
    data is damaged or passes the bit `limit`.
    """
    description, shift, stride = first, 64 - width, read64(first + STRIDE)
    # A block is transformed after the next is read: loading it at once would wait for its stores.
    previous, weights, to, quantiser = out + BLOCK_SIZE, out + 2 * BLOCK_SIZE, 0, 0
    # The window holds 64 bits. Each index is taken before it is refilled, so as not to wait.
    window = read_bits(data, position) >> 32 << 32 | shift_right(read_bits(data, position + 32), 32)
    index = shift_right(window, 64 - DC_WIDTH)
    for _ in range(count):
        table = read64(description + DC_TABLE)
        index, bits = _look_up(table, index, window)
        if rarely(bits == 0):
            return -1
        prediction = read64(description + PREDICTION)
        dc = read16(prediction) + shift_right(window, -bits) + read16(table + BIAS + 2 * index)
        write16(prediction, dc)

        table, k, used = read64(description + AC_TABLE), 0, 0
        while True:  # over two entries, which is what one refill lasts for
            index = shift_right(window << bits, shift)
            window, position = _refill(data, position, window << bits, used + bits)
            index, bits = _look_up(table, index, window)
            (before, k), used = _advance(table, index, window, bits, k, out), 0
            if k >= 63:
                break
            window, used = window << bits, bits
            index, bits = _look_up(table, shift_right(window, shift), window)
            before, k = _advance(table, index, window, bits, k, out)
            if k >= 63:
                break
        if rarely((before >= 63) & (before != k)):  # the second symbol belongs to the next block
            bits, k = 64 - read8(table + FIRST_SHIFT + index), before
        index = shift_right(window << bits, 64 - DC_WIDTH)
        window, position = _refill(data, position, window << bits, used + bits)
        if rarely(position > limit or 63 < k < END_OF_BLOCK):
            return -1

        if out:
            if to and rarely(transform_block(previous, quantiser, weights, to, stride)):
                return -1
            write16(out, dc)
            to, quantiser = read64(description + SAMPLES), read64(description + QUANTISER)
            write64(description + SAMPLES, to + read64(description + MCU_WIDTH))
            if k == END_OF_BLOCK:
                if rarely(fill_block(dc, read16(quantiser), to, stride)):
                    return -1
                to = 0
            out, previous = previous, out
        description = first if description == last else description + DESCRIPTION_SIZE
    if to and transform_block(previous, quantiser, weights, to, stride):
        return -1
    return position
