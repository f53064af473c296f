"""How stored columns become the values and the dicts of a sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from .._formats.cells import Name, decode_nested
from .._formats.column_types import Type
from .._types import Array, T
from .._util.arrays import as_tensor

Holder = Literal["tensor", "python", "numpy", "strings", "object"]


class Field(NamedTuple):
    name: Name
    stored: Type
    holder: Holder
    shape: tuple[int, ...]
    """The shape of one row's value within a batch's array."""
    array_type: np.dtype[Any]
    dtype: torch.dtype | None
    optional: bool

    @classmethod
    def of(cls, name: Name, seen: Type) -> Field:
        stored = seen.resolved()
        dtype = getattr(torch, stored.dtype) if stored.dtype else None
        holder: Holder
        if stored.is_ragged():
            optional = stored.kind == "member" and seen.gaps
            holder = "object" if optional or stored.kind in ("number", "nested") else "strings"
            return cls(name, stored, holder, (), np.dtype(object), dtype, optional)
        # Each of these collates to the column's own type. NumPy's uint64 does not collate at all.
        if stored.shape or seen.declared or stored.dtype == "uint64":
            holder = "tensor"
        else:
            holder = "python" if stored.dtype in ("bool", "int64", "float64") else "numpy"
        dtype = dtype if holder == "tensor" else None
        return cls(name, stored, holder, stored.shape, stored.array_type(), dtype, False)

    def widened(self) -> Field:
        """Return the field with its integers delivered as int64, as an embedding needs them."""
        if "int" not in self.stored.dtype:
            return self
        return self._replace(array_type=np.dtype(np.int64), dtype=torch.int64)

    def is_sequence(self) -> bool:
        """Return whether each value is a list or an array of numbers."""
        return self.stored.kind == "number" and bool(self.stored.shape) and all(self.stored.shape)

    def row_size(self) -> int:
        """Return the stored bytes per row. A variable-size value is stored as a start and stop."""
        if self.stored.is_ragged():
            return 16
        return self.stored.array_type().itemsize * int(np.prod(self.shape))

    def decoder(self) -> Callable[[memoryview], Any]:
        """Return the function that decodes a variable-size value from its bytes."""
        if self.stored.kind == "text":
            return lambda data: str(data, "utf-8", "surrogatepass")
        if self.stored.kind == "nested":
            return lambda data: decode_nested(str(data, "ascii"))
        if self.dtype is None:
            return bytes
        array_type, shape, dtype = self.stored.array_type(), self.stored.shape, self.dtype
        if len(shape) == 1:
            return lambda data: as_tensor(np.frombuffer(data, array_type).copy(), dtype)
        return lambda data: as_tensor(np.frombuffer(data, array_type).reshape(shape).copy(), dtype)

    def values(self, batch: Array) -> Sequence[Any]:
        if self.holder == "tensor":
            assert self.dtype is not None
            return as_tensor(batch, self.dtype).unbind()
        return list(batch) if self.holder == "numpy" else batch.tolist()


class Layout:
    """The nesting of a sample, which assembles a row's field values into dicts."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.tree = _tree([field.name for field in fields])
        """The nested dicts of a sample, with None in place of each value."""
        self._optional = [field.name[0] for field in fields if field.optional]
        self._is_flat = all(len(field.name) == 1 for field in fields)

    def sample(self, values: Iterator[Any]) -> Any:
        if not self._is_flat:
            return _filled(self.tree, values)
        sample = dict(zip(self.tree, values, strict=False))
        for name in self._optional:
            if sample[name] is None:
                del sample[name]
        return sample

    def reader(self, reads: Sequence[Callable[[T], Any]]) -> Callable[[T], Any]:
        """Return the function from a row to its sample, given one for each field."""
        if self.tree is None:
            return reads[0]
        if self._optional or not self._is_flat:
            return lambda row: self.sample(read(row) for read in reads)
        named = list(zip(self.tree, reads, strict=True))
        return lambda row: {name: read(row) for name, read in named}


def _tree(names: Sequence[Name]) -> Any:
    if () in names:
        return None
    branches: dict[str, list[Name]] = {}
    for key, *rest in names:
        branches.setdefault(key, []).append(tuple(rest))
    return {key: _tree(rest) for key, rest in branches.items()}


def _filled(tree: Any, values: Iterator[Any]) -> Any:
    return next(values) if tree is None else {key: _filled(tree[key], values) for key in tree}
