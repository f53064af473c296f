"""A dataset's column of sequences: its lengths, and its values by slices, with no sample read.

Both work for a `FileDataset` and a Hugging Face dataset, also behind `Subset` and `ConcatDataset`.
A `field` is a column's name. None means "input_ids", or else the only column of sequences.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from .._types import Array, Integers
from .._util.keys import as_indices
from .._util.messages import name_key
from .arrow_columns import HUGGING_FACE, ArrowSequences, list_columns, list_lengths
from .identify import Unrecognised
from .nodes import Concat, Map, Node, Select
from .resolve import FILES, class_names, resolve, resolve_by_class
from .slices import SequenceColumn, Slices, empty_table

TOKENS = "input_ids"
"""The field that is meant where samples have several sequences and none is named."""


def lengths_of(dataset: Any, field: Any = None) -> Integers:
    """Return the stored length of `field` in each sample, whatever transforms then make of it.

    Raises:
        Unrecognised: Only reading the samples could tell.
        ValueError: The dataset has no such column of sequences.
    """
    return by_sample(dataset, lambda leaf: _stored_lengths(leaf, field))


def by_sample(dataset: Any, read: Callable[[Any], Array]) -> Array:
    """Return a value for each sample, given those of each dataset inside the wrappers."""
    return _by_sample(resolve_by_class(dataset), read)


def _by_sample(node: Node, read: Callable[[Any], Array]) -> Array:
    if isinstance(node, Map):
        return _by_sample(node.child(), read)
    if isinstance(node, Select):
        return _by_sample(node.child(), read)[_indices(node)]
    if isinstance(node, Concat):
        return np.concatenate([_by_sample(child, read) for child in node.children()])
    if len(values := read(node.dataset)) != len(node.dataset):
        raise Unrecognised(f"{type(node.dataset).__name__} has a length of its own")
    return values


def _stored_lengths(dataset: Any, field: Any) -> Integers:
    kinds = class_names(dataset)
    if FILES in kinds:
        return _file_column(dataset, field).lengths()
    if HUGGING_FACE in kinds:
        return list_lengths(dataset, _chosen(list_columns(dataset), field, dataset))
    raise _unknown(dataset)


def sequence_column(dataset: Any, field: Any = None) -> SequenceColumn:
    """Return the column that holds exactly the values of `field` in the dataset's samples.

    It can be pickled. It raises as `lengths_of` does, and `Unrecognised` also for a transform.
    """
    return _column(resolve(dataset), field)


def _column(node: Node, field: Any) -> SequenceColumn:
    dataset = node.dataset
    if isinstance(node, Select):
        return SelectedSequences(_column(node.child(), field), _indices(node).copy())
    if isinstance(node, Concat):
        return JoinedSequences([_column(child, field) for child in node.children()])
    if node.owner == FILES:
        return _file_column(dataset, field)
    if node.owner == HUGGING_FACE:
        return ArrowSequences(dataset, _chosen(list_columns(dataset), field, dataset))
    raise _unknown(dataset)


def _unknown(dataset: Any) -> Unrecognised:
    name = type(dataset).__name__
    return Unrecognised(f"{name} is neither a FileDataset nor a Hugging Face dataset")


def _indices(node: Select) -> Integers:
    if (indices := as_indices(node.indices)) is None:
        raise Unrecognised("its indices are not plain integers")
    return indices


def _file_column(dataset: Any, field: Any) -> SequenceColumn:
    columns: dict[Any, SequenceColumn] | None = dataset._sequence_columns()
    if columns is None:
        raise Unrecognised("its reader is your own code")
    return columns[_chosen(columns, field, dataset)]


def _chosen(names: Collection[Any], field: Any, dataset: Any) -> Any:
    if field in names:
        return field
    if field is None and (TOKENS in names or len(names) == 1):
        return TOKENS if TOKENS in names else next(iter(names))
    kind, listed = type(dataset).__name__, ", ".join(name_key(name) for name in names if name)
    if field is None and names:
        raise ValueError(f"The {kind} has several columns of sequences. Name one of {listed}.")
    which = "" if field is None else f" named {name_key(field)}"
    others = f" It has {listed}." if listed else " Its rows have no names." * bool(names)
    raise ValueError(f"The {kind} has no column of sequences of numbers{which}.{others}")


class SelectedSequences(SequenceColumn):
    def __init__(self, inner: SequenceColumn, indices: Integers) -> None:
        super().__init__(inner.name, len(indices), inner.dtype, inner.item_shape)
        self._inner, self._indices = inner, indices

    def _locate(self, rows: Integers) -> Slices:
        return self._inner.locate(self._indices[rows])


class JoinedSequences(SequenceColumn):
    def __init__(self, parts: Sequence[SequenceColumn]) -> None:
        dtypes, first = {part.dtype for part in parts}, parts[0]
        is_mixed = len(dtypes) > 1
        if any(part.item_shape != first.item_shape for part in parts) or (
            is_mixed and any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
        ):
            raise Unrecognised("its parts give sequences of different types or shapes")
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])
        dtype = torch.int64 if is_mixed else first.dtype
        super().__init__(first.name, int(self._starts[-1]), dtype, first.item_shape)

    def _locate(self, rows: Integers) -> Slices:
        parts = self._starts.searchsorted(rows, "right") - 1
        table, held = empty_table(len(rows)), []
        for part in set(parts.tolist()):
            inside = parts == part
            table[inside], owners = self._parts[part].locate(rows[inside] - self._starts[part])
            held.append(owners)
        return Slices(table, held)
