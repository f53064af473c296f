"""Dequantising and the inverse DCT, with the rounding of libjpeg's `islow`.

Its builds agree only while nothing overflows 16 bits and no sample is more than 512 from grey.
Both are checked here. An overflow between the passes always breaks the second condition.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..jit import helper
from .instructions import FALSE, I16, I32, I64, Code, constant, inlined, read8, write16, write64

BLOCK_SIZE = 128
QUANTISER_SIZE = 2 * BLOCK_SIZE

# Rows are stored in pairs, interleaved, so that one instruction multiplies and adds two of them.
_ORDER = (0, 4, 2, 6, 1, 3, 5, 7)
_ZIGZAG = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[1 - sum(at) % 2]))
PLACES = [
    _ORDER.index(row) // 2 * 32 + _ORDER.index(column) * 4 + _ORDER.index(row) % 2 * 2
    for row, column in _ZIGZAG
]
"""The offset in a block of each coefficient, in the order of the file."""
_PLACES = np.array(PLACES, np.uint8)

# libjpeg's butterflies multiplied out, in units of 2**-13: the weights of inputs 0 and 4, of 2 and
# 6, and then for each of the first four outputs those of 1 and 3 and of 5 and 7.
_WEIGHTS = (
    (8192, 8192), (8192, -8192), (10703, 4433), (4433, -10704),
    (11363, 9633), (6437, 2260), (9633, -2259), (-11362, -6436),
    (6437, -11362), (2261, 9633), (2260, -6436), (9633, -11363),
)  # fmt: skip
WEIGHTS_SIZE = 64 * len(_WEIGHTS)


@inlined
def store_weights(code: Code, weights: Any) -> None:
    """Write a copy of the weights for each pass.

    LLVM would turn constants into slower shifts, and would spill a shared copy from registers.
    """
    for number, pair in enumerate(_WEIGHTS * 2):
        code.store(constant(I16, pair * 8), weights, 32 * number)


@helper
def store_quantiser(definition: int, quantiser: int) -> None:
    """Write a table in the order of a block, and then its double, which finds overflows."""
    for k in range(64):
        value = read8(definition + 1 + k)
        if read8(definition) >> 4:
            value = read8(definition + 1 + 2 * k) << 8 | read8(definition + 2 + 2 * k)
        write16(quantiser + _PLACES[k], value)
        write16(quantiser + BLOCK_SIZE + _PLACES[k], min(2 * value, 0xFFFF))


def _pass(code: Code, pairs: list[Any], weights: Any, shift: int, offset: int) -> list[Any]:
    """Return the eight outputs of eight transforms, from their inputs in pairs."""

    def weighted(pair: int, number: int) -> Any:
        return code.multiply_pairs(pairs[pair], code.load(I16, 16, weights, 32 * number))

    rounding = (2 * offset + 1) << (shift - 1)
    outer, inner = (code.add(weighted(0, number), rounding) for number in (0, 1))
    far, near = weighted(1, 2), weighted(1, 3)
    even = code.add(outer, far), code.add(inner, near), code.sub(inner, near), code.sub(outer, far)
    odd = [code.add(weighted(2, 4 + 2 * n), weighted(3, 5 + 2 * n)) for n in range(4)]
    outputs = [*map(code.add, even, odd), *map(code.sub, even[::-1], odd[::-1])]
    shifted = [code.ashr(output, shift) for output in outputs]
    return [code.pack(shifted[n : n + 2], -32768, 32767) for n in range(0, 8, 2)]


@helper
def fill_block(dc: int, quantiser: int, to: int, step: int) -> bool:
    """Write the samples of a block that has only a DC coefficient. Return whether it overflows."""
    value = (dc << 48 >> 48) * quantiser + 4 >> 3
    for row in range(8):
        write64(to + row * step, min(max(value + 128, 0), 255) * 0x0101010101010101)
    return not -512 <= value < 512


@inlined
def transform_block(
    code: Code, block: Any, quantiser: Any, weights: Any, to: Any, step: Any
) -> Any:
    """Write the samples of `block` and zero it. Return 0 unless something overflows."""
    pairs, excess = [], constant(I16, [0] * 16)
    for offset in range(0, BLOCK_SIZE, 32):
        values = code.load(I16, 16, block, offset)
        code.store(constant(I16, [0] * 16), block, offset)
        pairs.append(code.mul(values, code.load(I16, 16, quantiser, offset)))
        doubled = code.load(I16, 16, quantiser, BLOCK_SIZE + offset)
        size = code.call("abs", values, FALSE)
        excess = code.call("uadd.sat", excess, code.multiply_high("zext", size, doubled))

    rows = [code.view(two, I32) for two in _pass(code, pairs, weights, 11, 0)]
    quarters = [
        [
            code.pick([n + m for m in (0, 2, 8, 10, 4, 6, 12, 14)], *rows[at : at + 2])
            for at in (0, 2)
        ]
        for n in (0, 1)
    ]
    pairs = [
        code.view(code.pick([half + m for m in (0, 1, 2, 3, 8, 9, 10, 11)], *quarters[n]), I16)
        for half in (0, 4)
        for n in (0, 1)
    ]
    columns = _pass(code, pairs, code.add(weights, WEIGHTS_SIZE // 2), 18, 128)
    for two in columns:
        excess = code.or_(excess, code.and_(code.add(two, 384), -1024))

    order = [half + 4 * x + y for half in (0, 16) for y in range(4) for x in range(4)]
    sides = [
        code.view(code.pick(order, code.pack(columns[at : at + 2], 0, 255)), I32) for at in (0, 2)
    ]
    for y in (0, 2):
        four = code.view(code.pick([y + m for m in (0, 8, 1, 9, 4, 12, 5, 13)], *sides), I64)
        for element, row in enumerate((y, y + 1, y + 4, y + 5)):
            code.store(code.builder.extract_element(four, I32(element)), to, code.mul(step, row))
    return code.builder.zext(code.compare(code.mask(code.compare(excess, "!=", 0)), "!=", 0), I64)
