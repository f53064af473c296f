"""Which fields of a sample its length measures, as found by comparing a few samples.

That tells the length of a sample that was replaced, and the size to pad each field to.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._collation.sequences import is_sequence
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


def _field(sample: Any, field: Any) -> Any:
    return sample if field is None else sample[field]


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
        self._padded: dict[float, dict[Any, int]] = {}

    @functools.cached_property
    def _sizes(self) -> dict[tuple[Any, int], Array]:
        """The sizes of each field's first and last axis, in the probe's examples."""
        samples = [sample for _, sample in self._probe.examples()]
        has_fields = isinstance(schema_of(samples[0], is_sample=True), Branch)
        sizes = {}
        for field in self._probe.field_names() if has_fields else [None]:
            with contextlib.suppress(LookupError):  # not all samples have it
                for axis in (0, -1):
                    sizes[field, axis] = np.array([_size(_field(s, field), axis) for s in samples])
        return sizes

    @functools.cached_property
    def measures(self) -> dict[Any, Measure]:
        """The rule of each field that is measured. None stands for a sample without fields."""
        lengths = self._lengths[[index for index, _ in self._probe.examples()]]
        measures: dict[Any, Measure] = {}
        for (field, axis), sizes in self._sizes.items():
            if field not in measures and (measure := _fit(axis, sizes, lengths)):
                measures[field] = measure
        if self._column is not None and (named := self._probe.find_field(self._column)) is not None:
            measures[named] = Measure(0 if has_length(self._probe.sample(False)[named]) else None)
        return measures

    @functools.cached_property
    def ragged(self) -> set[Any]:
        """The fields that hold sequences of different lengths."""
        _, sample = next(self._probe.examples())
        varying = (
            field for (field, axis), sizes in self._sizes.items() if not axis and np.ptp(sizes)
        )
        return {field for field in varying if is_sequence(_field(sample, field))}

    def may_miss(self, patch: Patch) -> bool:
        """Return whether these values may change a length in a way that cannot be known."""
        varying = {field for (field, _), sizes in self._sizes.items() if np.ptp(sizes)}
        return not self.measures and bool(varying) and patch.field in (None, *varying)

    def lengths(self, indices: Integers, patches: Sequence[Patch], stored: Array) -> Array:
        """Return these samples' lengths with the edits. A field without one counts as `stored`."""
        if not patches or not self.measures:
            return stored
        concerned = [p for p in patches if p.before_transform or p.field in (None, *self.measures)]
        lengths = stored.copy() if concerned else stored
        for row, edits in edits_by_row(concerned).items():
            values = self._edited_values(int(indices[row]), edits)
            own = [self.measures[field].length_of(value) for field, value in values.items()]
            lengths[row] = np.max(own if len(own) == len(self.measures) else [*own, stored[row]])
        return lengths

    def _edited_values(self, index: int, edits: Any) -> Mapping[Any, Any]:
        """Return the value of each measured field that these edits of a sample replace."""
        if not any(patch.before_transform or patch.field is None for patch, _ in edits):
            return {patch.field: patch.value(number) for patch, number in edits}
        is_transformed = edits[0][0].before_transform
        with preserve_rng() if is_transformed else contextlib.nullcontext():
            sample = edited_sample(self._probe.dataset, index, edits, tuple)
        return {field: _field(sample, field) for field in self.measures}

    def padded_sizes(self, width: float) -> dict[Any, int]:
        """Return a size for each field that holds it in any sample of at most this length."""
        if width not in self._padded:
            fields = self.ragged.union(self.measures)
            sizes = {field: self._padded_size(field, width) for field in fields}
            self._padded[width] = {field: size for field, size in sizes.items() if size}
        return self._padded[width]

    def _padded_size(self, field: Any, width: float) -> int:
        measure = self.measures.get(field)
        if measure == Measure(0):
            return math.ceil(width)
        if measure is not None and measure.axis is None:
            return 0
        with contextlib.suppress(Unrecognised, ValueError):
            sizes = lengths_of(self._probe.dataset, field)
            return int(sizes.max(initial=0, where=self._lengths <= width))
        if measure is None or measure.axis != 0:
            return 0
        # The samples that were not compared may lie further from the line.
        return math.ceil(round((width - measure.offset + 3 * measure.error) / measure.slope, 3))
