"""Pointers to images that lie anywhere, and the vector loops of resampling."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import Emitter, operation

ROWS_AT_ONCE, BYTES_AT_ONCE = 4, 32
_I8, _I32 = ir.IntType(8), ir.IntType(32)


def _pointer_to(item: Any) -> Callable[[int], Any]:
    def resolve(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(types.intp), generate

    pointer: Callable[[int], Any] = intrinsic(resolve)
    return pointer


bytes_at = _pointer_to(types.uint8)
ints_at = _pointer_to(types.int32)
floats_at = _pointer_to(types.float32)
doubles_at = _pointer_to(types.float64)


def _load(code: Emitter, kind: Any, address: Any) -> Any:
    return code.builder.load(code.builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(code: Emitter, value: Any, address: Any) -> None:
    code.builder.store(value, code.builder.inttoptr(address, value.type.as_pointer()), align=1)


def _splat(code: Emitter, value: Any, lanes: int) -> Any:
    one = code.builder.insert_element(ir.Constant(ir.VectorType(_I32, 1), None), value, _I32(0))
    return code.pick(one, [0] * lanes)


def _weighted(
    code: Emitter, lanes: int, read: Callable[[Any], Any], weights: Any, taps: Any, bits: Any
) -> Any:
    """The sum over taps of the bytes `read(tap)` by fixed-point weights, rounded and clamped."""
    builder, wide = code.builder, ir.VectorType(_I32, lanes)
    shift = builder.trunc(bits, _I32)
    half = builder.lshr(builder.shl(_I32(1), shift), _I32(1))
    total = cgutils.alloca_once_value(builder, _splat(code, half, lanes))
    with _rolled(code, taps) as tap:
        weight = _load(code, _I32, builder.add(weights, builder.mul(tap, tap.type(4))))
        product = builder.mul(builder.zext(read(tap), wide), _splat(code, weight, lanes))
        builder.store(builder.add(builder.load(total), product), total)
    value = builder.ashr(builder.load(total), _splat(code, shift, lanes))
    for bound, limit in (("smax", 0), ("smin", 255)):
        value = code.call(f"llvm.{bound}.v{lanes}i32", wide, value, ir.Constant(wide, limit))
    return builder.trunc(value, ir.VectorType(_I8, lanes))


@contextlib.contextmanager
def _rolled(code: Emitter, count: Any) -> Iterator[Any]:
    """A loop of one turn or more. It is short, so unrolling it would only add branches."""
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
def across_rgb(code: Emitter, source: Any, step: Any, out: Any, out_step: Any, *taps: Any) -> None:
    """One output pixel of `ROWS_AT_ONCE` rows. It reads and writes a fourth byte, which is junk.

    `taps` are the address of their weights, their number and their bits.
    """
    builder, pixels = code.builder, ir.VectorType(_I32, ROWS_AT_ONCE)

    def in_row(address: Any, row_step: Any, row: int) -> Any:
        return builder.add(address, builder.mul(row_step, row_step.type(row)))

    def read(tap: Any) -> Any:
        column, at = ir.Constant(pixels, None), builder.add(source, builder.mul(tap, tap.type(3)))
        for row in range(ROWS_AT_ONCE):
            pixel = _load(code, _I32, in_row(at, step, row))
            column = builder.insert_element(column, pixel, _I32(row))
        return builder.bitcast(column, ir.VectorType(_I8, 4 * ROWS_AT_ONCE))

    result = builder.bitcast(_weighted(code, 4 * ROWS_AT_ONCE, read, *taps), pixels)
    for row in range(ROWS_AT_ONCE):
        _store(code, builder.extract_element(result, _I32(row)), in_row(out, out_step, row))


@operation
def down(code: Emitter, source: Any, step: Any, out: Any, *taps: Any) -> None:
    """`BYTES_AT_ONCE` bytes of one output row."""

    def read(tap: Any) -> Any:
        at = code.builder.add(source, code.builder.mul(tap, step))
        return _load(code, ir.VectorType(_I8, BYTES_AT_ONCE), at)

    _store(code, _weighted(code, BYTES_AT_ONCE, read, *taps), out)
