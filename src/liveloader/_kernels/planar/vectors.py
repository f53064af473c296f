"""Python's operators on LLVM values, for vector code whose widths and rounding must be exact.

Numba widens every integer to 64 bits and leaves the last pixels of a row to a scalar loop. Here
each operator issues one portable instruction, on the types that it is given.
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

BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()


def _shaped(item: Any, lanes: int) -> Any:
    return ir.VectorType(item, lanes) if lanes > 1 else item


def _arithmetic(of_integers: str, of_floats: str = "") -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        issue = getattr(self.builder, of_floats if self.is_float else of_integers)
        return self.new(issue(*self.matched(other)))

    return apply


def _comparison(sign: str) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        builder = self.builder
        of_integers = builder.icmp_unsigned if self.item == BYTE else builder.icmp_signed
        issue = builder.fcmp_ordered if self.is_float else of_integers
        return self.new(issue(sign, *self.matched(other)))

    return apply


class Value:
    """A scalar or a vector in the code being emitted. Bytes are unsigned, other integers signed.

    A Python number takes the other operand's type, and a scalar is repeated to fit a vector.
    """

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.item = raw.type.element if self.lanes > 1 else raw.type
        self.is_float = self.item in (FLOAT, DOUBLE)

    __add__, __sub__ = _arithmetic("add", "fadd"), _arithmetic("sub", "fsub")
    __mul__, __truediv__ = _arithmetic("mul", "fmul"), _arithmetic("", "fdiv")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    shifted_with_sign = _arithmetic("ashr")
    __lt__, __gt__, __ge__, equals = map(_comparison, ("<", ">", ">=", "=="))

    def __invert__(self) -> Value:
        return self.new(self.builder.not_(self.raw))

    def new(self, raw: Any) -> Value:
        return Value(self.builder, raw)

    def like(self, number: Value | float) -> Value:
        """Return a Python number as a constant of this type, and a value as it is."""
        if isinstance(number, Value):
            return number
        return self.new(
            ir.Constant(self.raw.type, [number] * self.lanes if self.lanes > 1 else number)
        )

    def matched(self, other: Value | float) -> tuple[Any, Any]:
        other = self.like(other)
        lanes = max(self.lanes, other.lanes)
        return self.repeated(lanes).raw, other.repeated(lanes).raw

    def repeated(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.item, lanes), None)
        return self.new(self.builder.insert_element(empty, self.raw, INT(0))).pick([0] * lanes)

    @staticmethod
    def joined(scalars: Sequence[Value]) -> Value:
        first = scalars[0]
        raw = ir.Constant(ir.VectorType(first.item, len(scalars)), None)
        for lane, scalar in enumerate(scalars):
            raw = first.builder.insert_element(raw, scalar.raw, INT(lane))
        return first.new(raw)

    def pick(self, lanes: Sequence[int]) -> Value:
        mask = ir.Constant(ir.VectorType(INT, len(lanes)), list(lanes))
        return self.new(self.builder.shuffle_vector(self.raw, self.raw, mask))

    def counting(self, lanes: int) -> Value:
        """Return the vector of this scalar plus 0, 1, 2 and so on."""
        return self + self.new(ir.Constant(ir.VectorType(self.item, lanes), list(range(lanes))))

    def to(self, item: Any, *, unsigned: bool = False) -> Value:
        """Convert each lane as C does. A float that becomes an integer must fit it."""
        if item == self.item:
            return self
        if item in (FLOAT, DOUBLE):
            if self.item == BYTE:
                return self.to(INT).to(item)
            name = ("fpext" if item == DOUBLE else "fptrunc") if self.is_float else "sitofp"
        elif self.is_float:
            name = "fptosi"
        elif item.width < self.item.width:
            name = "trunc"
        else:
            name = "zext" if unsigned or self.item.width <= 8 else "sext"
        return self.new(getattr(self.builder, name)(self.raw, _shaped(item, self.lanes)))

    def view(self, item: Any) -> Value:
        """Return the same bits as integers of another width."""
        lanes = self.lanes * self.item.width // item.width
        return self.new(self.builder.bitcast(self.raw, _shaped(item, lanes)))

    def choose(self, if_true: Value, if_false: Value | float) -> Value:
        return self.new(
            self.builder.select(self.raw, *if_true.repeated(self.lanes).matched(if_false))
        )

    def at_least(self, bound: Value | float) -> Value:
        """Return the greater in each lane, and `bound` for a NaN."""
        return (self > bound).choose(self, bound)

    def at_most(self, bound: Value | float) -> Value:
        return (self < bound).choose(self, bound)

    def any(self) -> Value:
        return self.view(ir.IntType(self.lanes)).to(LONG, unsigned=True) > 0

    def sum(self) -> Value:
        lanes = [self.builder.extract_element(self.raw, INT(lane)) for lane in range(self.lanes)]
        return self.new(functools.reduce(self.builder.add, lanes))

    def _call(self, name: str, *others: Value) -> Value:
        shape = f"v{self.lanes}" * (self.lanes > 1) + self.item.intrinsic_name
        kind = ir.FunctionType(self.raw.type, [self.raw.type] * (1 + len(others)))
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}.{shape}")
        return self.new(self.builder.call(function, [self.raw, *(each.raw for each in others)]))

    def floor(self) -> Value:
        return self._call("floor")

    def times_plus(self, factor: Value, term: Value) -> Value:
        """Multiply and add, with one rounding on a processor that can."""
        return self._call("fmuladd", factor, term)

    def high_product(self, other: Value, *, unsigned: bool = True) -> Value:
        """Return the upper halves of the products of 16-bit lanes."""
        first, second = (
            each.repeated(self.lanes).to(INT, unsigned=unsigned) for each in (self, other)
        )
        return (first * second >> 16).to(SHORT)

    def clipped(self) -> Value:
        """Return numbers as bytes, clamped and then truncated."""
        # LLVM narrows by saturating packs when it sees the clamp on integers.
        whole = self.at_least(-1).at_most(256).to(INT) if self.is_float else self
        return whole.at_least(0).at_most(255).to(BYTE)

    def load(self, item: Any, lanes: int = 1) -> Value:
        """Read from this address."""
        pointer = self.builder.inttoptr(self.raw, _shaped(item, lanes).as_pointer())
        return self.new(self.builder.load(pointer, align=1))

    def store(self, value: Value) -> None:
        """Write to this address."""
        pointer = self.builder.inttoptr(self.raw, value.raw.type.as_pointer())
        self.builder.store(value.raw, pointer, align=1)

    def stream(self, value: Value) -> None:
        """Write whole lines of the cache past it. A fence must follow."""
        pointer = self.builder.inttoptr(self.raw, value.raw.type.as_pointer())
        hint = self.builder.module.add_metadata([INT(1)])
        self.builder.store(value.raw, pointer, align=64).set_metadata("nontemporal", hint)

    def store_planes(self, planes: Sequence[Value], plane_step: Value, room: Value) -> None:
        """Write a vector of bytes to each plane, but no more than `room`, where the next begins."""
        lanes = planes[0].lanes
        with self.builder.if_else((room < lanes).raw, likely=False) as (at_the_end, elsewhere):
            with at_the_end:
                fits = room.like(0).to(BYTE).counting(lanes) < room.to(BYTE)
                for number, plane in enumerate(planes):
                    place = self + plane_step * number
                    place.store(fits.choose(plane, place.load(BYTE, lanes)))
            with elsewhere:
                for number, plane in enumerate(planes):
                    (self + plane_step * number).store(plane)


class Variable:
    """A value that a loop or a branch replaces."""

    def __init__(self, first: Value) -> None:
        self._builder = first.builder
        self._slot = cgutils.alloca_once_value(first.builder, first.raw)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


@contextlib.contextmanager
def loop(stop: Value, step: int = 1) -> Iterator[Value]:
    """Emit `for index in range(0, stop, step)`."""
    with cgutils.for_range_slice(stop.builder, LONG(0), stop.raw, LONG(step)) as (index, _):
        yield stop.new(index)


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    with condition.builder.if_then(condition.raw):
        yield


def _unpacked(builder: Any, raw: Any) -> Any:
    if isinstance(raw.type, ir.Aggregate):
        return [_unpacked(builder, member) for member in cgutils.unpack_tuple(builder, raw)]
    return Value(builder, raw)


def inlined(emit: Callable[..., Value | None]) -> Callable[..., int]:
    """Return a function of numbers or tuples, which inlines in a kernel what `emit` issues."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        result = emit(*_unpacked(builder, values[0]))
        return LONG(0) if result is None else result.raw

    def resolve(typing_context: Any, *kinds: Any) -> Any:
        widened = [types.int64 if isinstance(kind, types.Integer) else kind for kind in kinds]
        return types.int64(types.StarArgTuple.from_types(widened)), generate

    generated: Callable[..., int] = intrinsic(resolve)
    return generated
