"""Which part of a dataset and which file a sample comes from, and how the parts are read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._types import Integers
from .._util.keys import as_indices
from .identify import origin
from .nodes import Concat, Map, Node, Select, Zip
from .resolve import FILES, FOLDER, class_names, resolve, resolve_as_written, resolve_by_class

PartOf: TypeAlias = Callable[[Integers], Integers]
"""A function that gives each index a number, which is the same within one innermost part."""


def part_finder(dataset: Any) -> PartOf | None:
    """Return a function from indices to their parts, or None if nothing is concatenated."""
    return _part_finder(resolve_as_written(dataset))


def _part_finder(node: Node) -> PartOf | None:
    if isinstance(node, Map):
        return _part_finder(node.child())
    if isinstance(node, Select) and (inner := _part_finder(node.child())):
        if (given := as_indices(node.indices)) is None:
            return None
        picked = given.copy()  # the user may resize theirs
        return lambda indices: inner(picked[indices])
    if not isinstance(node, Concat):
        return None
    starts = np.array([0, *node.ends])
    nested = {n: finder for n, part in enumerate(node.children()) if (finder := _part_finder(part))}

    def part_of(indices: Integers) -> Integers:
        indices = indices % starts[-1]
        parts = starts.searchsorted(indices, side="right") - 1
        firsts: Integers = starts[parts]  # a part goes by its first index
        for part, finder in nested.items():
            inside = parts == part
            firsts[inside] += finder(indices[inside] - starts[part])
        return firsts

    return part_of


def source_ends(dataset: Any) -> tuple[int, ...] | None:
    """Return where each part ends, for a `ConcatDataset` that only transforms may wrap."""
    node = resolve_by_class(dataset)
    while isinstance(node, Map):
        node = node.child()
    return tuple(map(int, node.ends)) if isinstance(node, Concat) else None


def file_of(dataset: Any, index: Any) -> str | None:
    """Return the file that a sample comes from, or None if the dataset does not say."""
    with contextlib.suppress(Exception):
        path, index = resolve(dataset).locate(index)
        kinds = class_names(source := path[-1].dataset)
        if FOLDER in kinds or FILES in kinds:
            return str(source.samples[index][0] if FOLDER in kinds else source.locate(index)[0])
    return None


def reads_in_batches(dataset: Any, *, in_any_order: bool) -> bool:
    """Return whether `__getitems__` exists and may do more than read the keys one by one."""
    if not (read := getattr(dataset, "__getitems__", None)):
        return False
    node = resolve_as_written(dataset)
    if origin(read) != f"{node.owner}.__getitems__":
        return True
    # That of a `Zip` or a `FileDataset` only reads them in another order.
    if isinstance(node, Select) or (isinstance(node, Zip) and in_any_order):
        return any(reads_in_batches(c.dataset, in_any_order=in_any_order) for c in node.children())
    return not (node.owner == FILES and in_any_order)
