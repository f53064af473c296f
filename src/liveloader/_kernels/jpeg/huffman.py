"""Huffman lookup tables, whose entries decode up to two coefficients at once.

An entry needs only a symbol's code and the sign bit of its value to lie in the bits looked up.
The value is then the code and the value's bits, read as one number, plus a constant.
"""

from __future__ import annotations

from typing import Any

from ..jit import helper
from .instructions import I16, Code, inlined, read8, read16, read64, write8, write16, write64

# An entry has 8 bytes: its bits, the coefficients that it advances by, the same for its first
# symbol alone, and 16-bit constants for each symbol. One symbol is stored as two that coincide.
# An entry of 0 stands for a code too long to look up.
BITS, ADVANCE, FIRST_SHIFT, FIRST_ADVANCE, FIRST_BIAS, BIAS = 0, 1, 2, 3, 4, 6
END_OF_BLOCK = 128
"""The advance of the symbol that ends a block."""
WIDEST = 11
"""The most bits that are looked up."""

# Before its entries a table has the address of the symbols, and for each length of code the first
# that is longer, aligned left, and what turns a code into its symbol's index.
_SYMBOLS, _LIMITS, _OFFSETS = -128, -96, -64
SPARE = -8
"""The entry that `look_up_slowly` writes."""
TABLE_START, TABLE_SIZE = 128, 128 + (8 << WIDEST)


@helper
def _entry(symbol: int, code: int, length: int, is_positive: int) -> int:
    size, run = symbol & 15, symbol >> 4
    advance = run + 1 if size or run == 15 else END_OF_BLOCK
    bias = (0 if is_positive else 1 - (1 << size)) - (code << size) & 0xFFFF
    bits = length + size
    return bits | advance << 8 | 64 - bits << 16 | advance << 24 | bias << 32 | bias << 48


@helper
def build_table(definition: int, table: int, width: int, needs: int) -> None:
    """Build the table of single symbols that looks up `width` bits.

    A byte of `needs` for each entry says how many of those bits decide it.
    """
    symbols, code, index, filled = definition + 17, 0, 0, 0
    write64(table + _SYMBOLS, symbols)
    for length in range(1, 17):
        count = read8(definition + length)
        for number in range(count if length <= width else 0):
            symbol = read8(symbols + index + number)
            signs = 1 if symbol & 15 else 0
            need = length + signs
            for sign in range(signs + 1 if need <= width else 1):
                entry = _entry(symbol, code + number, length, sign) if need <= width else 0
                for _ in range(1 << max(width - need, 0)):
                    write64(table + 8 * filled, entry)
                    write8(needs + filled, need)
                    filled += 1
        write16(table + _OFFSETS + 2 * length, index - code)
        code, index = code + count, index + count
        write16(table + _LIMITS + 2 * (length - 1), code << 16 - length)
        code *= 2
    for rest in range(filled, 1 << width):
        write64(table + 8 * rest, 0)
        write8(needs + rest, 16)


@helper
def pair_symbols(table: int, width: int, needs: int) -> None:
    """Add to each entry the symbol that follows, where the same bits decide it."""
    for index in range(1 << width):
        entry = table + 8 * index
        bits, advance = read8(entry + BITS), read8(entry + ADVANCE)
        following = index << bits & (1 << width) - 1
        if bits and advance != END_OF_BLOCK and bits + read8(needs + following) <= width:
            second = table + 8 * following
            more = 64 - read8(second + FIRST_SHIFT)
            write8(entry + BITS, bits + more)
            write8(entry + ADVANCE, advance + read8(second + FIRST_ADVANCE))
            write16(entry + BIAS, read16(second + FIRST_BIAS) - (index >> width - bits << more))


@inlined
def _length(code: Code, limits: Any, bits: Any) -> Any:
    passed = code.compare(code.load(I16, 16, limits), "<=", code.splat(bits, I16, 16))
    return code.add(code.call("ctpop", code.mask(passed)), 1)


@helper
def look_up_slowly(table: int, window: int) -> bool:
    """Write the spare entry for the symbol that starts `window`. Return whether there is one."""
    length = _length(table + _LIMITS, window >> 48)
    if length > 16:
        return False
    code = window >> 64 - length & (1 << length) - 1
    index = code + read16(table + _OFFSETS + 2 * length) & 0xFF
    symbol = read8(read64(table + _SYMBOLS) + index)
    write64(table + SPARE, _entry(symbol, code, length, window >> 63 - length & 1))
    return True
