"""Reading `lengths=`: the numbers that were given, or a column of the dataset."""

from __future__ import annotations

import copy
import functools
import numbers
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from ..._datasets.transformed import check_one_split
from ..._tree.arrow_columns import HUGGING_FACE
from ..._tree.identify import Unrecognised
from ..._tree.resolve import class_names
from ..._tree.sequences import by_sample, lengths_of
from ..._tree.stored_fields import Relabelling, key_of, stored_values
from ..._types import Array
from ..._util.arrays import numbers_of
from ..._util.messages import name_key
from .buckets import Buckets
from .limits import check_numbers


class LengthSource:
    """A dataset's lengths as last read, which the copies of a sampler with other budgets share."""

    def __init__(self, dataset: Any, lengths: Any) -> None:
        if not hasattr(dataset, "__len__"):
            raise TypeError(
                f"dataset needs a length, which this {type(dataset).__name__} lacks. Write a "
                "stream to files for a FileDataset."
            )
        check_one_split(dataset, "BudgetSampler")
        is_named = isinstance(lengths, str | numbers.Integral) and not isinstance(lengths, bool)
        self.dataset, self.given = dataset, lengths
        self.column: str | int | None = np.asarray(lengths).item() if is_named else None
        self.latest = Buckets(self._read())

    def __deepcopy__(self, memo: dict[int, Any]) -> LengthSource:
        return copy.copy(self)  # it changes nothing that it holds

    def for_new_epoch(self) -> Buckets:
        """Return the lengths, which are read again if the dataset has grown or shrunk."""
        if len(self.latest.lengths) != len(self.dataset):
            self.refresh()
        return self.latest

    def refresh(self) -> None:
        if not np.array_equal(lengths := self._read(), self.latest.lengths):
            self.latest = Buckets(lengths)

    def _read(self) -> Array:
        given, count = self.given, len(self.dataset)
        if self.column is not None:
            given = self._read_column()
        elif not hasattr(given, "__len__") or isinstance(given, Mapping | Set | bytes):
            raise TypeError(
                "lengths should be a sequence of numbers or the name of a column, but got a "
                f"{type(given).__name__}"
            )
        if len(given) != count:
            raise ValueError(
                f"lengths should have a number for each of the dataset's {count} samples, but "
                f"has {len(given)}"
            )
        lengths = _as_numbers(given)
        check_numbers(lengths)
        return lengths

    def _read_column(self) -> Array:
        try:
            return by_sample(self.dataset, functools.partial(_column_of, field=self.column))
        except Unrecognised as error:
            raise ValueError(
                f"The lengths of {name_key(self.column)} cannot be found without reading the "
                f"samples: {error}. Pass lengths=, with a number for each sample."
            ) from None


def _as_numbers(given: Any) -> Array:
    """Return a flat copy of type float64, which holds any count exactly."""
    try:
        lengths = numbers_of(given)
    except ValueError:  # the entries are sequences
        lengths = np.empty((0, 0))
    if lengths.ndim == 1 and lengths.dtype.kind in "iuf":
        return lengths.astype(np.float64)
    for index, value in enumerate(given):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(
                f"lengths should be numbers, but that of index {index} is {name_key(value)}"
            )
    return lengths.astype(np.float64)


def _column_of(dataset: Any, field: Any) -> Array:
    """Return the lengths of a column's sequences, or else the numbers that it holds."""
    if isinstance(dataset, list | tuple):
        return _as_numbers([_length_in(sample, n, field) for n, sample in enumerate(dataset)])
    try:
        return lengths_of(dataset, field)
    except (Unrecognised, ValueError) as error:
        if HUGGING_FACE in class_names(dataset) and field in dataset.column_names:
            stored = dataset.select_columns(field).with_format("arrow")[:][field].to_numpy()
        else:
            stored = stored_values(dataset, field, Relabelling())
        if stored is None or stored.dtype.kind not in "iuf":
            if isinstance(error, ValueError):
                error.args = (f"{error} lengths= may also name a column of numbers.",)
            raise
        return stored  # type: ignore[no-any-return]


def _length_in(sample: Any, index: int, field: Any) -> Any:
    if (key := key_of(sample, field)) is None:
        has = f" has {name_key(list(sample))}" if isinstance(sample, Mapping) else " lacks it"
        raise ValueError(
            f"lengths={name_key(field)} is not a field of the samples: that at index {index}{has}"
        )
    value = sample[key]
    # The number of a dict's keys is no length, so that is left to be refused.
    return len(value) if has_length(value) and not isinstance(value, Mapping) else value


def has_length(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
