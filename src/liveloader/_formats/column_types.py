"""What a column holds, and the one type that holds what two parts of it do."""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

RAGGED = -1
"""The first dimension of lists whose lengths differ."""
EXACT_AS_FLOAT = 2**53
BFLOAT16 = "bfloat16"
UNKNOWN = "unknown"
"""The dtype of lists that hold nothing but gaps."""

Kind = Literal["empty", "number", "text", "bytes", "member", "nested"]
"""A member is bytes that a sample may lack. What is nested is any mix of lists and dicts."""


class Type(NamedTuple):
    """What was seen of a column. The first three fields, once `settled`, are how it is stored."""

    kind: Kind
    dtype: str = ""
    shape: tuple[int, ...] = ()
    """Of one value. An empty column has one if it holds empty lists."""
    declared: bool = False
    """Whether it is an array, whose file states its shape and whose scalars are tensors too."""
    gaps: bool = False
    huge: bool = False
    """Whether it has integers that would lose digits as floats."""
    lean: int = 0
    """Its values that look like numbers, less the others."""
    doubt: str = ""
    """A value that is not a number, and where it is."""

    def settled(self) -> Type:
        return _settled(self.kind, self.dtype, self.shape, self.gaps, self.huge)

    def is_ragged(self) -> bool:
        """Whether values differ in size, so that a row holds where its value starts and stops."""
        return self.kind != "number" or RAGGED in self.shape

    def array_type(self) -> np.dtype[Any]:
        return np.dtype("int16" if self.dtype == BFLOAT16 else self.dtype)

    def __str__(self) -> str:
        if self.kind != "number":
            return {"nested": "lists or dicts", "member": "tar members"}.get(self.kind, self.kind)
        return f"{self.dtype} values" + f" of shape {self.shape}" * bool(self.shape)


@functools.lru_cache(maxsize=1024)
def _settled(kind: Kind, dtype: str, shape: tuple[int, ...], gaps: bool, huge: bool) -> Type:
    if kind == "empty":
        return Type("number", "float64", (RAGGED,)) if shape else Type("text")
    if kind != "number":
        return Type(kind)
    if gaps and "float" not in dtype and "complex" not in dtype:
        dtype = "float64"
    if huge and "int" not in dtype:
        return Type("nested" if shape else "text")
    return Type(kind, dtype, shape)


def joined(first: Type, second: Type) -> Type | None:
    """None if no type holds both."""
    layout = first[:3] if first[:3] == second[:3] else _common_layout(first, second)
    if layout is None:
        return None
    return Type(
        *layout,
        first.declared or second.declared,
        _has_gaps(first, layout[2]) or _has_gaps(second, layout[2]),
        first.huge or second.huge,
        first.lean + second.lean,
        first.doubt or second.doubt,
    )


def _has_gaps(part: Type, shape: tuple[int, ...]) -> bool:
    """A missing list is an empty one, and so needs no NaN."""
    return not shape if part.kind == "empty" else part.gaps


def _common_layout(first: Type, second: Type) -> tuple[Kind, str, tuple[int, ...]] | None:
    if first.kind == "empty":
        first, second = second, first
    if second.kind == "empty":
        if first.kind == "empty":
            return "empty", "", first.shape or second.shape
        if first.shape:
            return first.kind, first.dtype, (RAGGED, *first.shape[1:])
        if not second.shape:
            return first[:3]
    elif first.kind == second.kind == "number":
        shape = _common_shape(first, second)
        dtypes = {first.dtype, second.dtype} - {UNKNOWN} or {UNKNOWN}
        mixes_truths = "bool" in dtypes and len(dtypes) > 1
        if shape is not None and (first.declared or not mixes_truths):
            return "number", _promoted(dtypes), shape
    if first.declared or second.declared or {first.kind, second.kind} & {"bytes", "member"}:
        return None
    flat = not (first.shape or second.shape or "nested" in (first.kind, second.kind))
    return "text" if flat else "nested", "", ()


def _common_shape(first: Type, second: Type) -> tuple[int, ...] | None:
    if first.shape == second.shape:
        return first.shape
    if not (first.shape and second.shape) or first.shape[1:] != second.shape[1:]:
        return None
    may_differ = RAGGED in (first.shape[0], second.shape[0]) or not (
        first.declared and second.declared
    )
    return (RAGGED, *first.shape[1:]) if may_differ else None


def _promoted(dtypes: set[str]) -> str:
    if len(dtypes) == 1:
        return dtypes.pop()
    return np.result_type(*(name.replace(BFLOAT16, "float32") for name in dtypes)).name
