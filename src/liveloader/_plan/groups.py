"""The groups of samples of one label that a user's sampler shows in its attributes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._util.keys import as_indices
from .sampler_state import SIZE_NAME, attributes_of, nested_samplers, whole_numbers_of

_GROUP_SIZE = re.compile(
    r"^_?((num|n)_instances?|m|((num|n)_)?(m|k|samples|instances|images|imgs)_per_"
    r"(class|label|identity|id|pid))$"
)


class Grouping(NamedTuple):
    """A sampler that gives `size` samples of one label in a row, and the attribute that says so."""

    sampler: Any
    name: str
    size: int

    def __str__(self) -> str:
        return f"the {type(self.sampler).__name__} gives groups of {self.name}={self.size} samples"


def grouping_of(sampler: Any, dataset: Any = None) -> Grouping | None:
    """Return the groups of this sampler or of one that it wraps, if any shows them."""
    for inner in nested_samplers(sampler):
        for name, size in whole_numbers_of(inner, _GROUP_SIZE).items():
            # Some samplers use such a name for the number of all samples.
            if size > 1 and not (hasattr(dataset, "__len__") and size >= len(dataset)):
                return Grouping(inner, name, size)
    return None


def sizes_grouped_for(sampler: Any) -> list[int]:
    """Return the batch sizes for which a sampler that gives groups has arranged them."""
    samplers = nested_samplers(sampler) if grouping_of(sampler) else ()
    return [size for inner in samplers for size in whole_numbers_of(inner, SIZE_NAME).values()]


def label_tables(sampler: Any) -> dict[str, dict[int, Any]]:
    """Return each index's label, by every attribute that maps labels to their indices."""
    tables = {}
    for name, value in attributes_of(sampler).items():
        if isinstance(value, Mapping) and (table := _inverted(value)):
            tables[name] = table
    return tables


def _inverted(members: Mapping[Any, Any]) -> dict[int, Any] | None:
    table: dict[int, Any] = {}
    for label, keys in members.items():
        if (indices := as_indices(keys)) is None:
            return None
        expected = len(table) + len(indices)
        table.update(dict.fromkeys(indices.tolist(), label))
        if len(table) != expected:  # numbers that repeat, such as cameras, are no indices
            return None
    return table


def already_follows(sampler: Any, indices: Any, labels: Any = None) -> bool:
    """Say whether a sampler is seen to hold these labels, or without any to omit these indices."""
    tables = list(label_tables(sampler).values())
    if len(tables) != 1 or (edited := as_indices(indices)) is None:
        return False
    if labels is None:
        return tables[0].keys().isdisjoint(edited.tolist())
    try:
        given = np.broadcast_to(
            labels.tolist() if hasattr(labels, "tolist") else labels, len(edited)
        )
    except (TypeError, ValueError, RuntimeError):
        return False
    pairs = zip(edited.tolist(), given.tolist(), strict=True)
    return all(tables[0].get(index, label) == label for index, label in pairs)
