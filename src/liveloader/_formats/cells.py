"""One column of a chunk of rows, and its conversion to the whole column's type."""

from __future__ import annotations

import base64
import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._types import Array, Integers
from .._util.messages import name_key
from .column_types import BFLOAT16, EXACT_AS_FLOAT, RAGGED, UNKNOWN, Type
from .source import Malformed

Name: TypeAlias = tuple[str, ...]
"""The path of keys to a value in a sample. It is empty if the value is the whole sample."""
_BYTES = "\0bytes"
_NONE = type(None)


class Packed(NamedTuple):
    """A column ready to store: an array with an item per row, or bytes with a span per row."""

    data: Array
    spans: Integers | None = None
    """Each row's start and stop in `data`. Both are -1 if the row lacks this tar member."""

    @classmethod
    def between(cls, data: Array, offsets: Array) -> Packed:
        return cls(data, np.stack([offsets[:-1], offsets[1:]], axis=1).astype(np.int64))


@dataclasses.dataclass(frozen=True)
class Cells:
    type: Type
    rows: int
    listed: Callable[[], Sequence[Any]]
    """A function that returns the values as Python objects, with None for missing ones."""
    numbers: Array | None = None
    gaps: Array | None = None
    """A mask of the missing values among `numbers`."""
    offsets: Integers | None = None
    """For a column of lists, where each list starts in `numbers`, followed by the last end."""
    strings: Packed | None = None
    """The values as bytes; for numbers parsed from text, their original spelling."""

    def packed(self, target: Type) -> Packed:
        """Convert the cells for storage as `target`, a resolved type that can hold them."""
        if target.kind == "number":
            return self._as_numbers(target)
        if self.strings is not None and target.kind != "nested":
            return self.strings
        encode = _nested if target.kind == "nested" else _flat
        values = [encode(value) for value in self.listed()]
        data = np.frombuffer(b"".join(values), np.uint8)
        packed = Packed.between(data, offsets_of(list(map(len, values))))
        if target.kind == "member":
            assert packed.spans is not None
            packed.spans[[value is None for value in self.listed()]] = -1
        return packed

    def _as_numbers(self, target: Type) -> Packed:
        dtype, is_ragged = target.array_type(), RAGGED in target.shape
        if self.numbers is None and is_ragged:
            return Packed(np.empty(0, np.uint8), np.zeros((self.rows, 2), np.int64))
        if self.numbers is None:
            return Packed(np.full(self.rows, np.nan, dtype))
        numbers = _cast(self.numbers, self.type.dtype, target)
        if self.gaps is not None:
            numbers = np.where(self.gaps, dtype.type("nan"), numbers)
        if not is_ragged:
            return Packed(numbers.reshape(self.rows, *target.shape))
        offsets = self.offsets
        if offsets is None:
            offsets = np.arange(self.rows + 1) * self.type.shape[0]
        item_size = dtype.itemsize * int(np.prod(target.shape[1:]))
        data = np.ascontiguousarray(numbers).reshape(-1).view(np.uint8)
        return Packed.between(data, offsets * item_size)


Chunk: TypeAlias = dict[Name, Cells]
"""The columns of one or more consecutive rows of a file."""


def no_cells(rows: int) -> Cells:
    return Cells(Type("empty"), rows, lambda: [None] * rows)


def offsets_of(lengths: Sequence[int] | Array) -> Integers:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def is_huge(numbers: Array) -> bool:
    if numbers.dtype.kind not in "iu" or numbers.itemsize < 8 or not numbers.size:
        return False
    return max(-int(numbers.min()), int(numbers.max())) > EXACT_AS_FLOAT


def number_cells(
    numbers: Array, gaps: Array | None, levels: Sequence[Array], listed: Callable[[], Sequence[Any]]
) -> Cells:
    """Build cells from flat `numbers` and the list lengths at each level, outermost first."""
    rows = len(levels[0]) if levels else len(numbers)
    shape = tuple(int(level[0]) if (level == level[0]).all() else RAGGED for level in levels)
    if RAGGED in shape[1:]:
        return Cells(Type("nested"), rows, listed)
    absent = 0 if gaps is None else int(gaps.sum())
    votes = 0 if levels else rows - absent
    kind = Type("number", numbers.dtype.name, shape, False, absent > 0, is_huge(numbers), votes)
    offsets = offsets_of(levels[0]) if levels else None
    return Cells(kind, rows, listed, numbers, gaps if absent else None, offsets)


def untyped_list_cells(levels: Sequence[Array], listed: Callable[[], Sequence[Any]]) -> Cells:
    """Build cells from lists that are empty or all null, and so have no known item type."""
    if gaps := int(levels[-1].sum()):
        cells = number_cells(np.zeros(gaps), np.ones(gaps, bool), levels, listed)
        return dataclasses.replace(cells, type=cells.type._replace(dtype=UNKNOWN))
    are_empty = not levels[0].any()
    return Cells(Type("empty", shape=(0,)) if are_empty else Type("nested"), len(levels[0]), listed)


def plain_cells(values: Sequence[Any], lines: Sequence[int] | None = None) -> Cells:
    """Build cells from Python values, such as JSON gives, and infer their type."""
    items, kinds = values, set(map(type, values)) - {_NONE}
    if not kinds:
        return no_cells(len(values))
    levels: list[Array] = []
    while kinds == {list}:
        levels.append(np.array([len(item or ()) for item in items]))
        items = list(itertools.chain.from_iterable(filter(None, items)))
        kinds = set(map(type, items)) - {_NONE}
    if not kinds:
        return untyped_list_cells(levels, lambda: values)
    if kinds == {bool} or kinds <= {int, float}:
        if (found := _numbers(items, kinds)) is not None:
            return number_cells(*found, levels, lambda: values)
        votes = 0 if levels else len(values)
        kind = Type("nested" if levels else "text", huge=True, votes=votes)
    elif levels or not kinds <= {str, int, float, bool}:
        kind = Type("bytes" if kinds == {bytes} and not levels else "nested")
    else:
        words = [row for row, value in enumerate(values) if isinstance(value, str | bool)]
        numbers = sum(type(value) in (int, float) for value in values)
        outlier = name_key(values[words[0]]) + (f" on line {lines[words[0]]}" if lines else "")
        kind = Type("text", votes=numbers - len(words), outlier=outlier)
    return Cells(kind, len(values), lambda: values)


def _numbers(items: Sequence[Any], kinds: set[type]) -> tuple[Array, Array | None] | None:
    """Return the numbers and a mask of the missing ones, or None if no dtype holds them exactly."""
    gaps = np.array([item is None for item in items]) if None in items else None
    items = items if gaps is None else [False if item is None else item for item in items]
    if kinds == {int, float} and any(type(x) is int and abs(x) > EXACT_AS_FLOAT for x in items):
        return None
    dtype = float if float in kinds else np.int64 if int in kinds else bool
    try:
        return np.array(items, dtype), gaps
    except OverflowError:
        return None


def _cast(numbers: Array, dtype: str, target: Type) -> Array:
    if dtype == BFLOAT16 != target.dtype:
        numbers = (numbers.astype(np.int32) << 16).view(np.float32)
    if "int" not in target.dtype and is_huge(numbers):
        raise Malformed(
            f"its {dtype} values would lose digits as {target.dtype}, which other files need. "
            "Save all files with one type."
        )
    return numbers.astype(target.array_type(), copy=False)


def _flat(value: Any) -> bytes:
    if value is None or isinstance(value, bytes):
        return value or b""
    text = value if isinstance(value, str) else json.dumps(value)
    return text.encode("utf-8", "surrogatepass")


def _nested(value: Any) -> bytes:
    return json.dumps(value, default=_tagged, separators=(",", ":")).encode()


def _tagged(value: Any) -> Any:
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    if type(value).__module__.partition(".")[0] in ("torch", "numpy"):
        raise Malformed(
            "it has a list that mixes arrays with other values. Save a tensor or a list of them "
            "for each column, or load it yourself in reader=."
        )
    return str(value)  # dates and the like


def _untagged(value: dict[str, Any]) -> Any:
    return base64.b64decode(value[_BYTES]) if _BYTES in value else value


decode_nested = json.JSONDecoder(object_hook=_untagged).decode
