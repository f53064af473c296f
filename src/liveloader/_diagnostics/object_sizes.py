"""Finding a dataset's large collections of Python objects, and estimating their size by sampling.

The size is that of the memory which a forked process copies by reading them. Reading an object
writes to its reference count, and so copies the page of its header, but not a buffer that it owns.
"""

from __future__ import annotations

import gc
import itertools
import math
import mmap
import random
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from .._tree.search import Reference, references

_FEW = 32
"""The most items of a collection that are each searched, as attributes are."""
_MAX_SEARCHED, _MAX_SAMPLED, _MIN_SAMPLED = 100_000, 200_000, 20
"""Limits on the objects visited, which bound the time whatever the size of the dataset."""
_MAX_DEPTH = 12
_MAX_OWNERS = 4
"""An object with more references than this is one that many items share, such as a class name."""
_SEQUENCES = (list, tuple)
_ITERABLES = (dict, set, frozenset, deque)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_SCALARS = (str, bytes, int, float, types.NoneType)
_OBJECT_OVERHEAD = 48
"""The usual bytes of an instance's header for the garbage collector, and its attribute slots."""


class ObjectCollection(NamedTuple):
    """A list, dict, set or array of many Python objects."""

    path: str
    length: int
    size: float
    """The bytes of the objects within it."""
    share: float
    """The same, with each object divided among all that refer to it, so that shares add up."""


def collections_in(roots: Mapping[str, Any]) -> list[ObjectCollection]:
    """Return the collections that named objects hold, at any depth, the largest first."""
    found, searched = _search(roots)
    budget = max(_MAX_SAMPLED // max(len(found), 1), _MIN_SAMPLED)
    sampler = _SizeSampler(searched)
    sized = [
        ObjectCollection(path, _length(value), *sampler.contents(value, budget))
        for path, value in found[: _MAX_SAMPLED // _MIN_SAMPLED]
    ]
    return sorted(sized, key=lambda each: -each.size)


def _search(roots: Mapping[str, Any]) -> tuple[list[tuple[str, Any]], dict[int, Any]]:
    """Return each long collection with its shortest path, and all that was visited, by `id`."""
    waiting, seen = deque(roots.items()), {id(root): root for root in roots.values()}
    found = []
    while waiting:
        path, value = waiting.popleft()
        if _length(value) > _FEW and not _holds_datasets(value):
            found.append((path, value))
        elif len(seen) < _MAX_SEARCHED:
            for form, name, inner in _members(value):
                is_leaf = issubclass(type(inner), (*_SCALARS, type, types.ModuleType))
                if not is_leaf and id(inner) not in seen:
                    seen[id(inner)] = inner
                    waiting.append((path + form.format(name), inner))
    return found, seen


def _base(value: Any) -> Any:
    """Return the built-in collection that a value is, whose methods run no code of the user's."""
    kind = type(value)
    return next((base for base in (*_SEQUENCES, *_ITERABLES) if issubclass(kind, base)), None)


def _length(value: Any) -> int:
    """Return the number of Python objects in a collection, or 0 for any other value."""
    if issubclass(type(value), np.ndarray):
        return int(value.size) if value.dtype.hasobject else 0
    return int(base.__len__(value)) if (base := _base(value)) else 0


def _holds_datasets(value: Any) -> bool:
    return type(value) in _SEQUENCES and issubclass(type(value[0]), Dataset)


def _members(value: Any) -> Iterator[Reference]:
    """Yield an object's attributes, the items of a short collection, or a table's columns."""
    kind, pandas = type(value), sys.modules.get("pandas")
    if pandas is not None and issubclass(kind, pandas.DataFrame | pandas.Series | pandas.Index):
        yield from _object_columns(value, pandas)
    elif issubclass(kind, _SEQUENCES):
        items = itertools.islice(_base(value).__iter__(value), _MAX_SEARCHED)
        yield from (("[{}]", place, item) for place, item in enumerate(items))
    elif issubclass(kind, np.ndarray):
        yield from ((".flat[{}]", place, value.flat[place]) for place in range(_length(value)))
    else:
        yield from references(value)
        for owner in kind.__mro__:
            for name, slot in vars(owner).items() if "__slots__" in vars(owner) else ():
                if type(slot) is types.MemberDescriptorType:
                    try:
                        yield ".{}", name, slot.__get__(value)
                    except AttributeError:  # it has not been set
                        continue


def _object_columns(table: Any, pandas: Any) -> Iterator[Reference]:
    """Yield views of those columns of a pandas table, and of its index, that hold objects."""
    columns = [("", "", table)]
    if isinstance(table, pandas.DataFrame):
        columns = [("[{!r}]", name, column) for name, column in table.items()]
    if not isinstance(table, pandas.Index):
        yield ".{}", "index", table.index
    for form, name, column in columns:
        is_text = getattr(column.dtype, "storage", None) == "python"
        # A MultiIndex holds numbers, and would make a tuple for each row.
        if (column.dtype == object or is_text) and not isinstance(column, pandas.MultiIndex):
            yield form, name, np.asarray(column.array)


def _reference_counts(items: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, items))


class _SizeSampler:
    """An estimator that measures a few items of each collection, and scales the result up."""

    def __init__(self, counted: Mapping[int, Any]) -> None:
        self._counted = counted
        self._enclosing: list[int] = []
        self._random = random.Random(0)
        self._own_references = _reference_counts([object()])[0]

    def contents(self, value: Any, budget: int) -> tuple[float, float]:
        """Return the size and share of all that a value refers to, visiting `budget` objects."""
        if budget < 1 or len(self._enclosing) >= _MAX_DEPTH:
            return 0.0, 0.0
        items, scale = self._some_items(value, budget)
        size = share = 0.0
        self._enclosing.append(id(value))
        counts = _reference_counts(items)
        for item, count in zip(items, counts, strict=True):
            is_elsewhere = id(item) in self._counted or id(item) in self._enclosing
            if is_elsewhere or issubclass(type(item), _CODE):
                continue
            own, owners = _own_size(item), max(count - self._own_references, 1)
            inner_size, inner_share = self.contents(item, budget // len(items) - 1)
            size += (own + inner_size) / (1 if owners <= _MAX_OWNERS else owners)
            share += (own + inner_share) / owners
        self._enclosing.pop()
        return size * scale, share * scale

    def _some_items(self, value: Any, budget: int) -> tuple[list[Any], float]:
        """Return some of the objects that a value refers to, and how many each stands for."""
        length, base = _length(value), _base(value)
        if length <= _FEW and not issubclass(type(value), np.ndarray):
            return gc.get_referents(value), 1.0
        # Half of the budget's digits go to the items, and the other half to what lies in each.
        count = min(length, math.isqrt(budget))
        if base in _ITERABLES:  # which have no access by position
            items = list(itertools.islice(base.__iter__(value), count))
            items += itertools.islice(dict.values(value), count) if base is dict else ()
        else:
            places = self._random.sample(range(length), count)
            items = [base.__getitem__(value, n) if base else value.flat[n] for n in places]
            if not base and value.dtype.names:  # each of these rows is made as it is read
                fields = [name for name in value.dtype.names if value.dtype[name].hasobject]
                items = [row[name] for row in items for name in fields]
        return items, length / max(count, 1)


def _own_size(value: Any) -> int:
    kind = type(value)
    if kind in _SCALARS or kind in _SEQUENCES or kind in _ITERABLES:
        size = sys.getsizeof(value)
    else:  # whose `__sizeof__` may count a buffer, or be slow
        size = kind.__basicsize__ + _OBJECT_OVERHEAD
    return min(-(-size // 16) * 16, mmap.PAGESIZE)  # Python's allocator aligns to 16 bytes
