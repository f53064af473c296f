"""Which part of a `ConcatDataset` an index falls in. Each part may give types of its own."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._types import Integers
from .._util.keys import as_indices
from .identify import TORCH_DATASETS, TRANSFORMED, getitem_owner

PartOf: TypeAlias = Callable[[Integers], Integers]
"""Gives each index a number, which is the same for those of one innermost part."""


def part_and_index(dataset: Any, index: int) -> tuple[int, int]:
    """The number of the part that holds one sample, and its index there."""
    index = index + len(dataset) if index < 0 else index
    part = bisect.bisect_right(dataset.cumulative_sizes, index)
    return part, index - (dataset.cumulative_sizes[part - 1] if part else 0)


def part_finder(dataset: Any) -> PartOf | None:
    """None if the dataset is all of a piece."""
    owner = getitem_owner(dataset)
    if owner == TRANSFORMED:
        return part_finder(dataset.dataset)
    if owner == f"{TORCH_DATASETS}.Subset" and (inner := part_finder(dataset.dataset)):
        if (given := as_indices(dataset.indices)) is None:
            return None
        picked = given.copy()  # the user may resize theirs
        return lambda indices: inner(picked[indices])
    if owner != f"{TORCH_DATASETS}.ConcatDataset":
        return None
    starts = np.array([0, *dataset.cumulative_sizes])
    nested = {n: finder for n, part in enumerate(dataset.datasets) if (finder := part_finder(part))}

    def part_of(indices: Integers) -> Integers:
        indices = indices % starts[-1]
        parts = starts.searchsorted(indices, side="right") - 1
        firsts: Integers = starts[parts]  # a part goes by its first index
        for part, finder in nested.items():
            inside = parts == part
            firsts[inside] += finder(indices[inside] - starts[part])
        return firsts

    return part_of
