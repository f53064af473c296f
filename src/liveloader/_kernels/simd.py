"""Vector instructions that LLVM does not find by itself, written as portable LLVM IR.

Every array is flat and contiguous. Under NUMBA_BOUNDSCHECK each access is checked like Numba's own.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR = 16
"""The number of values in one vector. As float32 they fill one cache line."""

_I32 = ir.IntType(32)
Operation = Callable[..., None]


class Emitter:
    """The arguments of one call, and the instructions that can be issued on them."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        self.context, self.builder = context, builder
        self.arguments = [
            context.make_array(kind)(context, builder, value)
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, values, strict=True)
        ]

    def _address(self, array: Any, start: Any, count: int) -> Any:
        if self.context.enable_boundscheck:
            for index in (start, self.builder.add(start, start.type(count - 1))):
                cgutils.do_boundscheck(self.context, self.builder, index, array.nitems)
        vector = ir.VectorType(array.data.type.pointee, count)
        return self.builder.bitcast(self.builder.gep(array.data, [start]), vector.as_pointer())

    def load(self, array: Any, start: Any, count: int) -> Any:
        return self.builder.load(self._address(array, start, count), align=1)

    def store(self, vector: Any, array: Any, start: Any, *, streaming: bool = False) -> None:
        address = self._address(array, start, vector.type.count)
        store = self.builder.store(vector, address, align=64 if streaming else 1)
        if streaming:
            store.set_metadata("nontemporal", self.builder.module.add_metadata([_I32(1)]))

    def pick(self, vector: Any, elements: Sequence[int]) -> Any:
        mask = ir.Constant(ir.VectorType(_I32, len(elements)), list(elements))
        return self.builder.shuffle_vector(vector, vector, mask)

    def prefetch(self, array: Any, at: Any) -> None:
        address = self.builder.gep(array.data, [at])
        self.prefetch_at(self.builder.bitcast(address, cgutils.voidptr_t))

    def prefetch_at(self, address: Any) -> None:
        """Issue a prefetch hint, which is harmless at any address."""
        self.call("llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))

    @contextlib.contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range(self.builder, count) as loop:
            yield loop.index

    def call(self, name: str, returns: Any, *values: Any) -> Any:
        kind = ir.FunctionType(returns, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, values)


def operation(emit: Callable[..., None]) -> Operation:
    """Return a function for kernels to call, which inlines the instructions that `emit` issues."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        unpacked = cgutils.unpack_tuple(builder, values[0])
        emitter = Emitter(context, builder, types.void(*signature.args[0]), unpacked)
        emit(emitter, *emitter.arguments)
        return context.get_dummy_value()

    def resolve(typing_context: Any, *kinds: Any) -> Any:
        widened = [types.intp if isinstance(kind, types.Integer) else kind for kind in kinds]
        return types.void(types.StarArgTuple.from_types(widened)), generate

    generated: Operation = intrinsic(resolve)
    return generated


def _copy_strip(pixels: range, channels: int) -> Operation:
    """Return the operation `(source, at, ys, y_stride, out, to, width)`, which copies a strip.

    Row `y` of the strip is the `pixels` that begin at `source[at + ys[y] * y_stride]`, each with
    its `channels` side by side; they go to separate planes. Rows where `ys[y] < 0` are left out.
    """

    def emit(
        code: Emitter, source: Any, at: Any, ys: Any, y_stride: Any, out: Any, to: Any, width: Any
    ) -> None:
        add, mul = code.builder.add, code.builder.mul
        plane = mul(ys.nitems, width)
        with code.loop(ys.nitems) as y:
            row = code.builder.load(code.builder.gep(ys.data, [y]))
            with code.builder.if_then(code.builder.icmp_signed(">=", row, row.type(0))):
                block = code.load(source, add(at, mul(row, y_stride)), len(pixels) * channels)
                place = add(to, mul(y, width))
                for channel in range(channels):
                    elements = [pixel * channels + channel for pixel in pixels]
                    code.store(code.pick(block, elements), out, place)
                    place = add(place, plane)

    return operation(emit)


def _normalise(elements: int, *, streaming: bool) -> Operation:
    """Return the conversion `(image, at, blocks, formula, terms, out, to, source, upcoming)`.

    `formula[terms:]` begins `high, low, shift`, and `x` becomes `x * (high + low) + shift`. A
    factor held in two floats rounds as a true division by 255 does, and costs far less. Meanwhile
    the matching part of `source[upcoming:]` is asked for from memory.
    """

    def emit(code: Emitter, image: Any, at: Any, blocks: Any, formula: Any, *rest: Any) -> None:
        first_term, out, to, source, upcoming = rest
        builder, floats = code.builder, ir.VectorType(ir.FloatType(), elements)
        terms = code.load(formula, first_term, 3)
        high, low, shift = (code.pick(terms, [term] * elements) for term in range(3))
        multiply_add = functools.partial(code.call, f"llvm.fmuladd.v{elements}f32", floats)
        with code.loop(blocks) as block:
            here = builder.add(at, builder.mul(block, block.type(elements)))
            code.prefetch(source, builder.add(upcoming, here))
            x = builder.uitofp(code.load(image, here, elements), floats)
            result = multiply_add(x, high, multiply_add(x, low, shift))
            code.store(result, out, builder.add(to, here), streaming=streaming)

    return operation(emit)


@operation
def fence(code: Emitter, array: Any) -> None:
    """Make the streaming stores to `array` visible to other cores."""
    code.builder.fence("seq_cst")


@operation
def prefetch_address(code: Emitter, address: Any) -> None:
    code.prefetch_at(code.builder.inttoptr(address, cgutils.voidptr_t))


@operation
def copy_bytes(code: Emitter, to: Any, source: Any, size: Any) -> None:
    """Copy bytes between two addresses, which nothing can check."""
    to, source = (code.builder.inttoptr(address, cgutils.voidptr_t) for address in (to, source))
    cgutils.raw_memcpy(code.builder, to, source, size, 1)


copy_column = _copy_strip(range(1), channels=1)
copy_forwards = _copy_strip(range(VECTOR), channels=1)
copy_backwards = _copy_strip(range(VECTOR)[::-1], channels=1)
split_rgb_forwards = _copy_strip(range(VECTOR), channels=3)
split_rgb_backwards = _copy_strip(range(VECTOR)[::-1], channels=3)
normalise_singles = _normalise(1, streaming=False)
normalise_blocks = _normalise(VECTOR, streaming=False)
normalise_streaming = _normalise(VECTOR, streaming=True)
"""The conversion that writes past the cache. Each block must fill one cache line."""
