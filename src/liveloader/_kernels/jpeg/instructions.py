"""The scalar and vector instructions that the decoder is written in, as portable LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FALSE = ir.IntType(1)(0)


class Code:
    """An IR builder with vector shorthands, whose integer operands stand for constants."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def __getattr__(self, name: str) -> Callable[[Any, Any], Any]:
        """Return the builder's binary instruction of that name."""
        return lambda left, right: getattr(self.builder, name)(left, _like(left, right))

    def compare(self, left: Any, relation: str, right: Any) -> Any:
        return self.builder.icmp_unsigned(relation, left, _like(left, right))

    def load(self, item: Any, count: int | None, address: Any, offset: Any = 0) -> Any:
        kind = ir.VectorType(item, count) if count else item
        return self.builder.load(self._pointer(kind, address, offset), align=1)

    def store(self, value: Any, address: Any, offset: Any = 0) -> None:
        self.builder.store(value, self._pointer(value.type, address, offset), align=1)

    def _pointer(self, kind: Any, address: Any, offset: Any) -> Any:
        return self.builder.inttoptr(self.add(address, offset), kind.as_pointer())

    def call(self, name: str, *values: Any) -> Any:
        """Call the LLVM intrinsic whose result has the type of its first operand."""
        kind = values[0].type
        suffix = f"v{kind.count}{kind.element}" if isinstance(kind, ir.VectorType) else kind
        values = tuple(_like(values[0], value) for value in values)
        signature = ir.FunctionType(kind, [value.type for value in values])
        module = self.builder.module
        function = cgutils.get_or_insert_function(module, signature, f"llvm.{name}.{suffix}")
        return self.builder.call(function, values)

    def convert(self, how: str, vector: Any, item: Any) -> Any:
        return getattr(self.builder, how)(vector, ir.VectorType(item, vector.type.count))

    def view(self, vector: Any, item: Any) -> Any:
        count = vector.type.count * vector.type.element.width // item.width
        return self.builder.bitcast(vector, ir.VectorType(item, count))

    def pick(self, elements: Sequence[int], first: Any, second: Any = None) -> Any:
        return self.builder.shuffle_vector(first, second or first, constant(I32, elements))

    def splat(self, value: Any, item: Any, count: int) -> Any:
        one = self.builder.bitcast(self.builder.trunc(value, item), ir.VectorType(item, 1))
        return self.pick([0] * count, one)

    def mask(self, truths: Any) -> Any:
        """Return an integer with one bit for each element of a comparison's result."""
        return self.builder.zext(self.builder.bitcast(truths, ir.IntType(truths.type.count)), I64)

    def multiply_high(self, extension: str, left: Any, right: Any) -> Any:
        """Return the upper halves of the products of 16-bit elements."""
        wide = [self.convert(extension, value, I32) for value in (left, _like(left, right))]
        return self.convert("trunc", self.lshr(self.mul(*wide), 16), I16)

    def multiply_pairs(self, left: Any, right: Any) -> Any:
        """Multiply 16-bit elements, and add each pair of neighbouring products."""
        products = self.mul(self.convert("sext", left, I32), self.convert("sext", right, I32))
        return self.add(*(self.pick(range(n, left.type.count, 2), products) for n in (0, 1)))

    def pack(self, two: Sequence[Any], low: int, high: int) -> Any:
        """Clamp two 32-byte vectors to elements of half the width, in the order that AVX2 has.

        That order is: the first half of each, and then the second half of each.
        """
        count = two[0].type.count
        order = [
            side + half + n for half in (0, count // 2) for side in (0, count)
            for n in range(count // 2)
        ]  # fmt: skip
        clamped = self.call("smin", self.call("smax", self.pick(order, *two), low), high)
        return self.convert("trunc", clamped, ir.IntType(128 // count))


def constant(item: Any, values: Sequence[int]) -> Any:
    return ir.Constant(ir.VectorType(item, len(values)), list(values))


def _like(model: Any, value: Any) -> Any:
    return ir.Constant(model.type, value) if isinstance(value, int) else value


def inlined(emit: Callable[..., Any]) -> Callable[..., int]:
    """Return a function of integers for kernels to call, which inlines what `emit` issues."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return emit(Code(builder), *cgutils.unpack_tuple(builder, values[0])) or I64(0)

    def resolve(typing_context: Any, *kinds: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types([types.int64] * len(kinds))), generate

    generated: Callable[..., int] = intrinsic(resolve)
    return generated


def _reader(item: Any) -> Callable[..., int]:
    return inlined(lambda code, address: code.builder.zext(code.load(item, None, address), I64))


def _writer(item: Any) -> Callable[..., int]:
    return inlined(
        lambda code, address, value: code.store(code.builder.trunc(value, item), address)
    )


# All give int64. Numba's own unsigned values turn into floats when they meet signed ones.
read8, read16, read64 = _reader(I8), _reader(I16), _reader(I64)
write8, write16, write64 = _writer(I8), _writer(I16), _writer(I64)


@inlined
def shift_right(code: Code, value: Any, count: Any) -> Any:
    """Shift zeros in, by `count` modulo 64."""
    return code.lshr(value, code.and_(count, 63))


@inlined
def read_bits(code: Code, data: Any, position: Any) -> Any:
    """Return at least 57 bits from the bit `position` on, the first of them highest."""
    word = code.call("bswap", code.load(I64, None, data, code.lshr(position, 3)))
    return code.shl(word, code.and_(position, 7))


@inlined
def rarely(code: Code, condition: Any) -> Any:
    """Return `condition`, and tell the compiler to lay out the code for its being false."""
    return code.call("expect", condition, 0)


@inlined
def lowest_bit(code: Code, value: Any) -> Any:
    return code.call("cttz", value, FALSE)


def on_stack(size: int) -> Callable[[], int]:
    """Return a function that gives the address of `size` bytes on its caller's stack."""
    return inlined(
        lambda code: code.builder.ptrtoint(cgutils.alloca_once(code.builder, I64, size // 8), I64)
    )
