"""Walking and inspecting samples and batches of any structure."""

from __future__ import annotations

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from .._types import Array
from .arrays import numbers_of

_MIN_SIDE = 8
_CHANNELS = (1, 3)


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each value within nested containers, after the keys that lead to it."""
    items: Any
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        items = vars(value).items()
    elif callable(getattr(type(value), "to_dict", None)):  # such as PyG's Data
        items = value.to_dict().items()
    else:
        yield path, value
        return
    for key, item in items:
        yield from leaves(item, (*path, key))


def walk(roots: Iterable[Any], children: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Yield each object from `roots` down once, last child first. Saved states rely on that."""
    waiting, seen = list(roots), set()
    while waiting:
        if id(current := waiting.pop()) not in seen:
            seen.add(id(current))
            yield current
            waiting.extend(children(current))


def tree_map(function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """Return a copy of nested containers and dataclasses, with `function` applied to each leaf."""
    if is_leaf(value):
        return function(value)
    if isinstance(value, Mapping | list):
        mapped: Any = copy.copy(value) if isinstance(value, MutableMapping | list) else {}
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            mapped[key] = tree_map(function, item, is_leaf)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        mapped = copy.copy(value)
        for name in (f.name for f in dataclasses.fields(value) if hasattr(value, f.name)):
            # The dataclass may be frozen.
            object.__setattr__(mapped, name, tree_map(function, getattr(value, name), is_leaf))
        return mapped
    if not isinstance(value, tuple):
        return function(value)
    items = [tree_map(function, item, is_leaf) for item in value]
    try:
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    except TypeError:  # a subclass whose constructor takes other arguments
        return tuple(items)


def as_numbers(leaf: Any) -> Array | None:
    if isinstance(leaf, Tensor):
        is_plain = not (leaf.is_sparse or leaf.is_nested or leaf.is_quantized or leaf.is_meta)
        return numbers_of(leaf) if is_plain else None
    is_pil = type(leaf).__module__.startswith("PIL.")
    if is_pil or isinstance(leaf, np.ndarray | np.number | float | int):
        numbers = np.asarray(leaf)
        return numbers if numbers.dtype.kind in "biufc" else None
    return None


def as_image(leaf: Any) -> Array | None:
    """Return an image as `[C, H, W]`, or None for anything else. Only a PIL one may lack C."""
    numbers = as_numbers(leaf)
    if numbers is None or numbers.dtype.kind == "c":
        return None
    if numbers.ndim == 2 and type(leaf).__module__.startswith("PIL."):
        numbers = numbers[None]
    if numbers.ndim == 3 and len(numbers) not in _CHANNELS:
        numbers = np.moveaxis(numbers, 2, 0)
    is_image = numbers.ndim == 3 and len(numbers) in _CHANNELS
    return numbers if is_image and min(numbers.shape[1:]) >= _MIN_SIDE else None


def first_image(sample: Any) -> tuple[Any, Array] | None:
    """Return a sample's first image, both as the sample holds it and as an array."""
    for _, leaf in leaves(sample):
        if (image := as_image(leaf)) is not None:
            return leaf, image
    return None


def digest(value: Any) -> int:
    """Return a checksum of the numbers and text within a value. Other objects do not count."""
    total = 0
    for _, leaf in leaves(value):
        if (numbers := as_numbers(leaf)) is not None:
            total = zlib.crc32(numbers.tobytes(), total)
        elif isinstance(leaf, str | bytes):
            total = zlib.crc32(ascii(leaf).encode(), total)
    return total


def name_field(path: tuple[Any, ...]) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in path)
