"""Huffman lookup tables, whose entries decode up to two coefficients at once.

An entry needs only a symbol's code and the sign bit of its value to lie in the bits looked up.
The value is then the code and the value's bits, read as one number, plus a constant.
"""

from __future__ import annotations

from typing import Any

from ..jit import helper
from .instructions import (
    I8,
    I16,
    Code,
    inlined,
    rarely,
    read8,
    read16,
    read64,
    shift_right,
    write8,
    write16,
    write64,
)

WIDEST = 11
"""The most bits that are looked up."""
SPARE = 1 << WIDEST
"""The index of the entry that `look_up_slowly` writes."""
END_OF_BLOCK = 128
"""The advance of the symbol that ends a block."""
_LONGEST = 26
"""The most bits of an entry, as of a valid AC symbol. Two such and an index fit 64 bits."""

# A table is an array for each field of its entries: the bits that one takes, or 0 for a code too
# long to look up, and the coefficients that it advances by; the same for its first symbol alone;
# and the 16-bit constants of both symbols. One symbol is stored as two that coincide.
BITS, ADVANCE, FIRST_SHIFT, FIRST_ADVANCE, FIRST_BIAS, _, BIAS, _, _SYMBOLS = range(
    0, 9 * (SPARE + 64), SPARE + 64
)
# Then come the address of the symbols, and for each length of code the first code that is longer,
# aligned left, and what turns a code into its symbol's index.
_LIMITS, _OFFSETS, TABLE_SIZE = _SYMBOLS + 32, _SYMBOLS + 64, _SYMBOLS + 128


@helper
def _describe(symbol: int, code: int, length: int, is_positive: int) -> tuple[int, int, int]:
    """Return the bits, the advance and the constant of a symbol."""
    size, run = symbol & 15, symbol >> 4
    advance = run + 1 if size or run == 15 else END_OF_BLOCK
    return length + size, advance, (0 if is_positive else 1 - (1 << size)) - (code << size)


@helper
def build_table(definition: int, table: int, width: int, needs: int) -> None:
    """Build the table of single symbols that looks up `width` bits.

    A byte of `needs` for each entry says how many of those bits decide it.
    """
    symbols, code, index, at = definition + 17, 0, 0, 0
    write64(table + _SYMBOLS, symbols)
    for length in range(1, 17):
        count = read8(definition + length)
        for number in range(count if length <= width else 0):
            symbol = read8(symbols + index + number)
            signs = 1 if symbol & 15 else 0
            need = length + signs
            for sign in range(signs + 1 if need <= width else 1):
                bits, advance, bias = _describe(symbol, code + number, length, sign)
                end = at + (1 << max(width - need, 0))
                while at < end:
                    _fill(table, at, bits if need <= width else 0, advance, bias)
                    _fill_bytes(needs + at, need)
                    at += 16
                at = end
        write16(table + _OFFSETS + 2 * length, index - code)
        code, index = code + count, index + count
        write16(table + _LIMITS + 2 * (length - 1), code << 16 - length)
        code *= 2
    while at < 1 << width:
        _fill(table, at, 0, 0, 0)
        _fill_bytes(needs + at, 16)
        at += 16


_fill_bytes = inlined(lambda code, at, value: code.store(code.splat(value, I8, 16), at))


@inlined
def _fill(code: Code, table: Any, at: Any, bits: Any, advance: Any, bias: Any) -> None:
    """Write 16 equal entries."""
    fields = (BITS, bits), (FIRST_SHIFT, code.sub(bits.type(64), bits))
    for field, value in (*fields, (ADVANCE, advance), (FIRST_ADVANCE, advance)):
        code.store(code.splat(value, I8, 16), code.add(table, at), field)
    for field in (FIRST_BIAS, BIAS):
        code.store(code.splat(bias, I16, 16), code.add(table, code.shl(at, 1)), field)


@helper
def pair_symbols(table: int, width: int, needs: int) -> None:
    """Add to each entry the symbol that follows, where the same bits decide it."""
    start = 0
    while start < 1 << width:
        bits, advance = read8(table + BITS + start), read8(table + ADVANCE + start)
        # The entries from `start` on share their first symbol, and differ in the bits after it.
        after = width - bits if 0 < bits < width else 0
        for rest in range(1 << after if after and advance != END_OF_BLOCK else 0):
            index, second = start + rest, rest << bits
            if read8(needs + second) <= after:
                more = 64 - read8(table + FIRST_SHIFT + second)
                bias = read16(table + FIRST_BIAS + 2 * second) - (start >> after << more)
                write8(table + BITS + index, bits + more)
                write8(table + ADVANCE + index, advance + read8(table + FIRST_ADVANCE + second))
                write16(table + BIAS + 2 * index, bias)
        start += 1 << after


@inlined
def _length(code: Code, limits: Any, bits: Any) -> Any:
    passed = code.compare(code.load(I16, 16, limits), "<=", code.splat(bits, I16, 16))
    return code.add(code.call("ctpop", code.mask(passed)), 1)


@helper
def look_up_slowly(table: int, window: int) -> int:
    """Write the spare entry for the symbol that starts `window`. Return its bits.

    If there is no such symbol, the entry takes no bits and advances to beyond any block's end.
    """
    length = _length(table + _LIMITS, window >> 48)
    bits = advance = bias = 0
    if length <= 16:
        code = shift_right(window, -length)
        index = code + read16(table + _OFFSETS + 2 * length) & 0xFF
        symbol = read8(read64(table + _SYMBOLS) + index)
        bits, advance, bias = _describe(symbol, code, length, window >> 63 - length & 1)
    if rarely(not 0 < bits <= _LONGEST):
        bits, advance = 0, 64
    write8(table + FIRST_SHIFT + SPARE, 64 - bits)
    write8(table + ADVANCE + SPARE, advance)
    write8(table + FIRST_ADVANCE + SPARE, advance)
    write16(table + FIRST_BIAS + 2 * SPARE, bias)
    write16(table + BIAS + 2 * SPARE, bias)
    return bits
