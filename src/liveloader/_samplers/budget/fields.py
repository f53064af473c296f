"""Which fields of a sample its length measures, as found by comparing a few samples.

That tells the length of a sample that was replaced, and the size to pad each field to.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._collation.sequences import FieldPath, is_sequence
from ..._edits.applying import edited_sample, edits_by_row
from ..._edits.probe import SampleProbe
from ..._edits.schema import Branch, schema_of
from ..._tree.identify import Unrecognised
from ..._tree.sequences import lengths_of
from ..._types import Array, Integers, Patch
from ..._util.rng import preserve_rng
from .source import has_length

_TOLERANCE = 0.02
"""How far lengths may be from a line, as a share of the greatest, since seconds come rounded."""


class Measure(NamedTuple):
    """A rule by which a field's size gives a sample's length."""

    axis: int | None
    """The axis whose size counts, or None if the field holds the length as a number."""
    slope: float = 1
    offset: float = 0
    error: float = 0

    def length_of(self, value: Any) -> float:
        size = float(value) if self.axis is None else _size(value, self.axis)
        if (self.slope, self.offset) == (1, 0):
            return size
        return max(0, round(self.slope * size + self.offset, 6))


def _size(value: Any, axis: int) -> int:
    shape = getattr(value, "shape", None)
    if shape is not None:
        return int(shape[axis]) if len(shape) else 0
    return len(value) if isinstance(value, Sequence) else 0


def _field(sample: Any, path: FieldPath) -> Any:
    return functools.reduce(operator.getitem, path, sample)


def _paths(value: Any, path: FieldPath) -> Iterator[FieldPath]:
    """Yield the path of a field, and those of the containers and sequences within it."""
    yield path
    if isinstance(value, Mapping | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if has_length(item):
                yield from _paths(item, (*path, key))


def _is_within(path: FieldPath, patch: Patch) -> bool:
    return patch.field is None or path[:1] == (patch.field,)


def _fit(axis: int, sizes: Array, lengths: Array) -> Measure | None:
    """Return the rule that gives these lengths from these sizes, if there is one."""
    distinct = len(np.unique(sizes))
    # A length may be that of the longest of several fields.
    is_a_bound = distinct > 1 and (sizes <= lengths).all() and (sizes == lengths).any()
    if is_a_bound or (sizes.any() and (sizes == lengths).all()):
        return Measure(axis)
    if distinct < 2:
        return None
    slope, offset = np.polyfit(sizes, lengths, 1)
    if distinct == 2:  # any two points lie on a line
        slope, offset = lengths.sum() / sizes.sum(), 0
    error = np.abs(slope * sizes + offset - lengths).max()
    is_close = slope > 0 and error <= _TOLERANCE * np.ptp(lengths) and np.ptp(lengths) > 0
    return Measure(axis, float(slope), float(offset), float(error)) if is_close else None


class LengthFields:
    """The fields that a sampler's lengths measure. Samples are read only once that is needed."""

    def __init__(self, dataset: Any, lengths: Array, column: Any) -> None:
        self._probe, self._lengths, self._column = SampleProbe(dataset, 0), lengths, column
        self._padded: dict[float, dict[FieldPath, int]] = {}

    @functools.cached_property
    def _sizes(self) -> dict[tuple[FieldPath, int], Array]:
        """The sizes of each field's first and last axis, in the probe's examples."""
        samples = [sample for _, sample in self._probe.examples()]
        has_fields = isinstance(schema_of(samples[0], is_sample=True), Branch)
        first, sizes = self._probe.sample(False), {}
        nested = (path for key in self._probe.field_names() for path in _paths(first[key], (key,)))
        for field in nested if has_fields else [()]:
            with contextlib.suppress(LookupError, TypeError):  # not all samples have it
                for axis in (0, -1):
                    sizes[field, axis] = np.array([_size(_field(s, field), axis) for s in samples])
        return sizes

    @functools.cached_property
    def _indices(self) -> list[int]:
        return [index for index, _ in self._probe.examples()]

    @functools.cached_property
    def measures(self) -> dict[FieldPath, Measure]:
        """The rule of each field that is measured."""
        lengths = self._lengths[self._indices]
        measures: dict[FieldPath, Measure] = {}
        for (field, axis), sizes in self._sizes.items():
            if field not in measures and (measure := _fit(axis, sizes, lengths)):
                measures[field] = measure
        if self._column is not None and (named := self._probe.find_field(self._column)) is not None:
            # A rule that fits comes first, since a transform may have changed the column's size.
            plain = Measure(0 if has_length(self._probe.sample(False)[named]) else None)
            measures.setdefault((named,), plain)
        return measures

    @functools.cached_property
    def ragged(self) -> set[FieldPath]:
        """The fields that hold sequences of different lengths."""
        _, sample = next(self._probe.examples())
        varying = (
            field for (field, axis), sizes in self._sizes.items() if not axis and np.ptp(sizes)
        )
        return {field for field in varying if is_sequence(_field(sample, field))}

    def may_miss(self, patch: Patch) -> bool:
        """Return whether these values may change a length in a way that cannot be known."""
        varying = {field for (field, _), sizes in self._sizes.items() if np.ptp(sizes)}
        return not self.measures and any(_is_within(field, patch) for field in varying)

    def lengths(self, indices: Integers, patches: Sequence[Patch], stored: Array) -> Array:
        """Return these samples' lengths with the edits. A field without one counts as `stored`."""
        if not patches or not self.measures:
            return stored
        concerned = [
            patch
            for patch in patches
            if patch.before_transform or any(_is_within(field, patch) for field in self.measures)
        ]
        lengths = stored.copy() if concerned else stored
        for row, edits in edits_by_row(concerned).items():
            values = self._edited_values(int(indices[row]), edits)
            own = [self.measures[field].length_of(value) for field, value in values.items()]
            lengths[row] = np.max(own if len(own) == len(self.measures) else [*own, stored[row]])
        return lengths

    def _edited_values(self, index: int, edits: Any) -> Mapping[FieldPath, Any]:
        """Return the value of each measured field that these edits of a sample replace."""
        if not any(patch.before_transform or patch.field is None for patch, _ in edits):
            new = {patch.field: patch.value(number) for patch, number in edits}
            return {field: _field(new, field) for field in self.measures if field[0] in new}
        is_transformed = edits[0][0].before_transform
        with preserve_rng() if is_transformed else contextlib.nullcontext():
            sample = edited_sample(self._probe.dataset, index, edits, tuple)
        return {field: _field(sample, field) for field in self.measures}

    def padded_sizes(self, width: float) -> dict[FieldPath, int]:
        """Return a size for each field that holds it in any sample of at most this length."""
        if width not in self._padded:
            fields = self.ragged.union(self.measures)
            sizes = {field: self._padded_size(field, width) for field in fields}
            self._padded[width] = {field: size for field, size in sizes.items() if size}
        return self._padded[width]

    def _padded_size(self, field: FieldPath, width: float) -> int:
        measure = self.measures.get(field)
        if measure == Measure(0):
            return math.ceil(width)
        if measure is not None and measure.axis is None:
            return 0
        with contextlib.suppress(Unrecognised, ValueError):
            column = field if len(field) > 1 else next(iter(field), None)
            sizes = lengths_of(self._probe.dataset, column)
            # They differ if a transform changes the field, as when it makes features of audio.
            if np.array_equal(sizes[self._indices], self._sizes[field, 0]):
                return int(sizes.max(initial=0, where=self._lengths <= width))
        if measure is None or measure.axis != 0:
            return 0
        # The samples that were not compared may lie further from the line.
        return math.ceil(round((width - measure.offset + 3 * measure.error) / measure.slope, 3))
