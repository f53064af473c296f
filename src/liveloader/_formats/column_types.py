"""Column types, the promotion of two types to one that holds both, and the limit on columns."""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from .source import MAX_COLUMNS, Malformed

RAGGED = -1
"""The marker, as a shape's first dimension, of lists whose lengths differ."""
SPAN_BYTES = 16
"""What a row stores of a value that has no fixed size: its start and stop."""
EXACT_AS_FLOAT = 2**53
BFLOAT16 = "bfloat16"
UNKNOWN = "unknown"
"""The dtype of lists that hold only missing values."""

Kind = Literal["empty", "number", "text", "bytes", "member", "nested"]
"""The kinds of column. "member" is a tar member, and "nested" any mix of lists and dicts."""


class Type(NamedTuple):
    """A column's inferred type. Once `resolved`, its first three fields say how it is stored."""

    kind: Kind
    dtype: str = ""
    shape: tuple[int, ...] = ()
    """The shape of one value. It is (0,) for an "empty" column of empty lists."""
    declared: bool = False
    """Whether the file declares the column as an array, so that its scalars are tensors too."""
    gaps: bool = False
    huge: bool = False
    """Whether the column has integers that would lose digits as floats."""
    votes: int = 0
    """The number of values that look like numbers, minus the number of the others."""
    outlier: str = ""
    """An example of a value that is not a number, with its line, for warnings."""

    def resolved(self) -> Type:
        return _resolved(self.kind, self.dtype, self.shape, self.gaps, self.huge)

    def is_ragged(self) -> bool:
        """Return whether values differ in size, so that each row stores a start and a stop."""
        return self.kind != "number" or RAGGED in self.shape

    def array_type(self) -> np.dtype[Any]:
        return np.dtype("int16" if self.dtype == BFLOAT16 else self.dtype)

    def __str__(self) -> str:
        if self.kind != "number":
            return {"nested": "lists or dicts", "member": "tar members"}.get(self.kind, self.kind)
        return f"{self.dtype} values" + f" of shape {self.shape}" * bool(self.shape)


@functools.lru_cache(maxsize=1024)
def _resolved(kind: Kind, dtype: str, shape: tuple[int, ...], gaps: bool, huge: bool) -> Type:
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
    """Return the type that holds the values of both types, or None if there is none."""
    layout = first[:3] if first[:3] == second[:3] else _common_layout(first, second)
    if layout is None:
        return None
    return Type(
        *layout,
        first.declared or second.declared,
        _has_gaps(first, layout[2]) or _has_gaps(second, layout[2]),
        first.huge or second.huge,
        first.votes + second.votes,
        first.outlier or second.outlier,
    )


def _has_gaps(part: Type, shape: tuple[int, ...]) -> bool:
    """Return whether a part of a column needs NaN. A missing list is empty, so it needs none."""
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
        mixes_bools = "bool" in dtypes and len(dtypes) > 1
        if shape is not None and (first.declared or not mixes_bools):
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


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise Malformed(
            f"it has more than {MAX_COLUMNS:,} columns, the limit. Choose some with columns=, or "
            "save their values as one array."
        )
