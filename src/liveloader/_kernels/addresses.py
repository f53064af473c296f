"""Pointers to images that lie anywhere, and the vector loops of resampling."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import VECTOR, Emitter, operation

WIDE, NARROW = 32, 16
"""The bytes that are weighted at once, and the other side of a block that is transposed."""
_I8, _I32 = ir.IntType(8), ir.IntType(32)


def _pointer_to(item: Any) -> Callable[[int], Any]:
    def resolve(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(types.intp), generate

    pointer: Callable[[int], Any] = intrinsic(resolve)
    return pointer


bytes_at = _pointer_to(types.uint8)
shorts_at = _pointer_to(types.uint16)
ints_at = _pointer_to(types.int32)
longs_at = _pointer_to(types.uint64)
signed_longs_at = _pointer_to(types.int64)
floats_at = _pointer_to(types.float32)
doubles_at = _pointer_to(types.float64)


def _call(typing_context: Any, function: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.IntType(64), [value.type for value in unpacked])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), unpacked)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


call_at: Callable[[int, tuple[int, ...]], int] = intrinsic(_call)
"""A call of the function at an address, which takes and returns 64-bit integers."""


def _load(code: Emitter, kind: Any, address: Any) -> Any:
    return code.builder.load(code.builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(code: Emitter, value: Any, address: Any) -> None:
    code.builder.store(value, code.builder.inttoptr(address, value.type.as_pointer()), align=1)


def _splat(code: Emitter, value: Any, elements: int) -> Any:
    one = code.builder.insert_element(ir.Constant(ir.VectorType(_I32, 1), None), value, _I32(0))
    return code.pick(one, [0] * elements)


@contextlib.contextmanager
def _rolled(code: Emitter, count: Any) -> Iterator[Any]:
    """Emit a loop of one turn or more, so short that unrolling it would only add branches."""
    builder, module = code.builder, code.builder.module
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(count.type)
    yield index
    following = builder.add(index, index.type(1))
    index.add_incoming(index.type(0), before)
    index.add_incoming(following, builder.block)
    back = builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], str(len(module.metadata)))
    loop.operands = (loop, hint)
    back.set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


@operation
def weigh_rows(
    code: Emitter, source: Any, step: Any, out: Any, weights: Any, taps: Any, bits: Any
) -> None:
    """Write `WIDE` sums over `taps` rows, by fixed-point weights, rounded and clamped to bytes."""
    builder, wide = code.builder, ir.VectorType(_I32, WIDE)
    shift = builder.trunc(bits, _I32)
    half = builder.lshr(builder.shl(_I32(1), shift), _I32(1))
    total = cgutils.alloca_once_value(builder, _splat(code, half, WIDE))
    with _rolled(code, taps) as tap:
        weight = _load(code, _I32, builder.add(weights, builder.mul(tap, tap.type(4))))
        row = _load(code, ir.VectorType(_I8, WIDE), builder.add(source, builder.mul(tap, step)))
        product = builder.mul(builder.zext(row, wide), _splat(code, weight, WIDE))
        builder.store(builder.add(builder.load(total), product), total)
    value = builder.ashr(builder.load(total), _splat(code, shift, WIDE))
    for bound, limit in (("smax", 0), ("smin", 255)):
        value = code.call(f"llvm.{bound}.v{WIDE}i32", wide, value, ir.Constant(wide, limit))
    _store(code, builder.trunc(value, ir.VectorType(_I8, WIDE)), out)


@operation
def copy_reversed(code: Emitter, source: Any, out: Any) -> None:
    """Copy `VECTOR` bytes, last first."""
    _store(
        code, code.pick(_load(code, ir.VectorType(_I8, VECTOR), source), range(VECTOR)[::-1]), out
    )


@operation
def split_pixels(code: Emitter, source: Any, out: Any, plane_step: Any) -> None:
    """Copy `VECTOR` pixels, whose three channels are interleaved, into planes."""
    pixels = _load(code, ir.VectorType(_I8, 3 * VECTOR), source)
    for channel in range(3):
        plane = code.pick(pixels, range(channel, 3 * VECTOR, 3))
        _store(code, plane, _row(code, out, plane_step, channel))


def _row(code: Emitter, first: Any, step: Any, number: int) -> Any:
    return code.builder.add(first, code.builder.mul(first.type(number), step))


def _shuffle(code: Emitter, first: Any, second: Any, elements: Sequence[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_I32, len(elements)), list(elements))
    return code.builder.shuffle_vector(first, second, mask)


def _transposed(code: Emitter, rows: list[Any]) -> list[Any]:
    """Transpose each of two square blocks that lie side by side, by four perfect shuffles."""
    half = NARROW // 2
    low = [block + n + side for block in (0, NARROW) for n in range(half) for side in (0, WIDE)]
    masks = low, [element + half for element in low]
    for _ in range(4):
        rows = [
            _shuffle(code, rows[n], rows[n + half], mask) for n in range(half) for mask in masks
        ]
    return rows


@operation
def rows_to_strip(code: Emitter, source: Any, step: Any, strip: Any) -> None:
    """Transpose `WIDE` rows of `NARROW` bytes to `NARROW` rows of `WIDE`, end to end."""
    rows = [
        _load(code, ir.VectorType(_I8, NARROW), _row(code, source, step, n)) for n in range(WIDE)
    ]
    pairs = [_shuffle(code, rows[n], rows[n + NARROW], range(WIDE)) for n in range(NARROW)]
    for number, column in enumerate(_transposed(code, pairs)):
        _store(code, column, _row(code, strip, strip.type(WIDE), number))


@operation
def strip_to_rows(code: Emitter, strip: Any, out: Any, step: Any) -> None:
    """Transpose a strip back to `WIDE` rows of `NARROW` bytes."""
    places = [_row(code, strip, strip.type(WIDE), number) for number in range(NARROW)]
    columns = [_load(code, ir.VectorType(_I8, WIDE), place) for place in places]
    for number, pair in enumerate(_transposed(code, columns)):
        for start in (0, NARROW):
            row = code.pick(pair, range(start, start + NARROW))
            _store(code, row, _row(code, out, step, number + start))
