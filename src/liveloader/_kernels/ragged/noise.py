"""The kernel that draws normal noise for erased boxes.

A box's values are those of `np.random.default_rng([seed, top, left]).standard_normal(n, "f4")`,
which seeded streams have always held. NumPy holds the GIL to seed each generator, and then
branches on each value's sign. This is PCG64, and Marsaglia and Tsang's ziggurat of 256 layers.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir

from ..addresses import floats_at, ints_at, signed_longs_at
from ..jit import helper, kernel
from ..jpeg.instructions import I64, Code, inlined, on_stack, read64, write64

_f: Any = np.float32
_LOW = 0xFFFFFFFF
_I128 = ir.IntType(128)
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_WORDS = 256
"""The 32-bit words that are drawn at a time."""
_STATE, _INCREMENT, _BUFFER = 0, 16, 32
_generator_space = on_stack(_BUFFER + 4 * _WORDS)


def _layers(tail: float) -> tuple[Any, Any, Any]:
    """Return each layer's width, the 23-bit numbers that lie under the curve, and its height."""
    edges, density = [tail], math.exp(-0.5 * tail**2)
    area = tail * density + math.sqrt(math.pi / 2) * math.erfc(tail / math.sqrt(2))
    for _ in range(254):
        edges.append(math.sqrt(-2 * math.log(area / edges[-1] + math.exp(-0.5 * edges[-1] ** 2))))
    widths = np.array([area / density, *edges[::-1]])
    inside = np.rint(np.array([tail, 0, *widths[1:-1]]) / widths * 2**23).astype(np.int32)
    heights = np.array([1, *np.exp(-0.5 * widths[1:] ** 2)], np.float32)
    # The sign bit lies above the layer's, so the negative widths follow the positive ones.
    return np.concatenate([widths, -widths]).astype(np.float32) * _f(2**-23), inside, heights


_TAIL = 3.6541528853610088
_WIDTHS, _INSIDE, _HEIGHTS = _layers(_TAIL)


@inlined
def _advance(code: Code, generator: Any) -> Any:
    """Take PCG64 a step further, and return its output."""
    state, increment = (code.load(_I128, None, generator, at) for at in (_STATE, _INCREMENT))
    code.store(state := code.add(code.mul(state, _MULTIPLIER), increment), generator, _STATE)
    high, low = (code.builder.trunc(half, I64) for half in (code.lshr(state, 64), state))
    return code.call("fshr", code.xor(high, low), code.xor(high, low), code.lshr(high, 58))


@inlined
def _start(code: Code, generator: Any) -> None:
    """Turn 256 bits of seed, whose 64-bit halves lie high first, into a state and an increment."""
    halves = [code.load(_I128, None, generator, at) for at in (_STATE, _INCREMENT)]
    state, sequence = (code.or_(code.shl(each, 64), code.lshr(each, 64)) for each in halves)
    code.store(increment := code.or_(code.shl(sequence, 1), 1), generator, _INCREMENT)
    code.store(code.add(state, increment), generator, _STATE)


@helper
def _hashed(value: int, constant: int, factor: int) -> tuple[int, int]:
    following = constant * factor & _LOW
    value = (value ^ constant) * following & _LOW
    return value ^ value >> 16, following


@helper
def _seed(generator: int, seed: int, top: int, left: int) -> None:
    """Spread three numbers over the generator as NumPy's `SeedSequence` does."""
    pool, high, constant = signed_longs_at(generator + _BUFFER), seed >> 32 & _LOW, 0x43B0D7E5
    words = (seed & _LOW, high, top, left) if high else (seed & _LOW, top, left, high)
    for n in range(4):
        pool[n], constant = _hashed(words[n], constant, 0x931E8875)
    for source in range(4):
        for target in range(4):
            if source != target:
                value, constant = _hashed(pool[source], constant, 0x931E8875)
                value = 0xCA01F9DD * pool[target] - 0x4973F715 * value & _LOW
                pool[target] = value ^ value >> 16
    constant = 0x8B51F9DD
    for n in range(8):
        value, constant = _hashed(pool[n % 4], constant, 0x58F38DED)
        ints_at(generator)[n] = value
    _start(generator)
    _advance(generator)


@helper
def _word(generator: int, used: int) -> tuple[int, int]:
    """Return the next word, and how many of the buffer's have then been used."""
    if used == _WORDS:
        for pair in range(_WORDS // 2):
            write64(generator + _BUFFER + 8 * pair, _advance(generator))
        used = 0
    return ints_at(generator + _BUFFER)[used] & _LOW, used + 1


@helper
def _uniform(generator: int, used: int) -> tuple[Any, int]:
    word, used = _word(generator, used)
    return _f(word >> 8) * _f(2**-24), used


@helper
def _fill(generator: int, out_at: int, count: int) -> None:
    out, done, used = floats_at(out_at), 0, _WORDS
    while done < count:
        word, used = _word(generator, used)
        layer, size = word & 255, word >> 9
        out[done] = x = _f(np.int32(size)) * _WIDTHS[word & 511]
        if size < _INSIDE[layer]:
            done += 1
        elif layer:
            share, used = _uniform(generator, used)
            height = (_HEIGHTS[layer - 1] - _HEIGHTS[layer]) * share + _HEIGHTS[layer]
            done += height < math.exp(-0.5 * x * x)
        else:
            beyond = down = _f(0)
            while down + down <= beyond * beyond:
                first, used = _uniform(generator, used)
                second, used = _uniform(generator, used)
                beyond, down = -_f(1 / _TAIL) * math.log1p(-first), -math.log1p(-second)
            out[done] = -(_f(_TAIL) + beyond) if size >> 8 & 1 else _f(_TAIL) + beyond
            done += 1


@kernel
def draw(requests: int, count: int, out: int) -> None:
    """Write float32 end to end. Each request is four int64: a seed, top, left and a number."""
    generator = _generator_space()
    for at in range(requests, requests + 32 * count, 32):
        _seed(generator, read64(at), read64(at + 8), read64(at + 16))
        _fill(generator, out, read64(at + 24))
        out += 4 * read64(at + 24)
