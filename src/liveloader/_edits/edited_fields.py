"""The values of one field for all samples, as the loader would deliver them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._tree.field_values import as_values, equal_values, is_same, joined
from .._tree.stored_fields import LABEL, Relabelling, stored_values
from .._types import Array, Integers, Patch
from .._util.fields import INPUT
from .._util.rng import preserve_rng
from .applying import edited_sample, edits_by_row
from .leaves import Leaf
from .probe import SampleProbe
from .schema import leaves_of
from .store import Edits


class EditedField:
    """One field's stored values with the edits applied. An edit updates only its own samples."""

    def __init__(self, probe: SampleProbe, field: Any, stored: Array) -> None:
        self._probe, self._field, self.stored = probe, field, stored
        self._latest: tuple[Edits | None, int, Array] = None, 0, stored

    def values(self, edits: Edits) -> Array:
        """Return the value of each sample, as the same array until a value changes."""
        known, revision, values = self._latest
        revision, changes = edits.changes_since(revision if known is edits else edits.revision)
        if known is not edits or changes is None:
            indices = np.arange(len(values))
        else:
            indices = np.array([i for i in changes if i < len(values)], dtype=np.int64)
        if not is_same(current := self._at(edits, indices), values[indices]):
            values = _with(values, indices, current)
        self._latest = edits, revision, values
        return values

    def _at(self, edits: Edits, indices: Integers) -> Array:
        values, patches = self.stored[indices], edits.patches(indices)
        unknown: list[int] = []
        for patch in patches:
            if patch.before_transform and (self._field == INPUT or not self._probe.keeps_fields()):
                unknown += patch.rows.tolist()
            elif patch.field in (None, self._field):
                values = _with(values, patch.rows, as_values(_field_values(patch, self._field)))
        if not unknown:
            return values
        dataset, by_row = self._probe.dataset, edits_by_row(patches)
        with preserve_rng():  # only the transform can tell what becomes of these
            read = [edited_sample(dataset, int(indices[r]), by_row[r], tuple) for r in unknown]
        return _with(values, np.array(unknown), as_values(sample[self._field] for sample in read))


def _field_values(patch: Patch, field: Any) -> Any:
    """Return one field's value for each row of a patch that covers the field."""
    schema, leaves = patch.schema, patch.leaves
    if patch.field is None:
        number = schema.keys.index(field)
        first = sum(1 for child in schema.children[:number] for _ in leaves_of(child))
        schema, leaves = schema.children[number], leaves[first:]
    if isinstance(schema, Leaf):
        return leaves[0][patch.slots]
    return [schema.build(leaf[slot] for leaf in leaves) for slot in patch.slots]


def _with(values: Array, indices: Integers, new: Array) -> Array:
    """Return a copy of `values` with some entries changed, in a type that holds them all."""
    both = joined([values, new]) if values.dtype != new.dtype else np.append(values, new)
    both[indices] = both[len(values) :]
    return both[: len(values)]


def agrees(probe: SampleProbe, field: Any, values: Array) -> bool:
    """Return whether a few samples, when read, hold these values in the field."""
    samples = {index: sample for index, sample in probe.examples() if index < len(values)}
    found = as_values(sample[field] for sample in samples.values())
    return bool(equal_values(found, values[list(samples)]).all())


class FieldReader:
    """A reader of whole fields, from where the dataset stores them or else by one scan."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._scanned: dict[Any, Array] = {}

    def read(self, probe: SampleProbe, fields: Sequence[Any], label: Any) -> list[Array]:
        found = {field: self._find(probe, field, field == label) for field in fields}
        if missing := [field for field, values in found.items() if values is None]:
            self._scanned.update(zip(missing, self._scan(missing), strict=True))
        return [self._scanned[f] if (values := found[f]) is None else values for f in fields]

    def _find(self, probe: SampleProbe, field: Any, is_label: bool) -> Array | None:
        for name in (field, LABEL) if is_label else (field,):
            values = stored_values(self._dataset, name, Relabelling())
            if values is not None and agrees(probe, field, values):
                return values
        values = self._scanned.get(field)
        is_whole = values is not None and len(values) == len(self._dataset)
        return values if values is not None and is_whole and agrees(probe, field, values) else None

    def _scan(self, fields: Sequence[Any]) -> list[Array]:
        columns: list[list[Any]] = [[] for _ in fields]
        failures: list[str] = []
        with preserve_rng():
            for index in range(len(self._dataset)):
                try:
                    sample = self._dataset[index]
                except Exception as error:  # it may be excluded, or skipped under on_error
                    failures.append(f"index {index}, with {type(error).__name__}: {error}")
                    sample = dict.fromkeys(fields)
                for column, field in zip(columns, fields, strict=True):
                    value = sample[field]
                    column.append(value.tolist() if hasattr(value, "tolist") else value)
        if failures:
            warnings.warn(
                f"{len(failures)} samples could not be read while looking for the fields {fields}, "
                f"so differ and unseen do not hold for them. The first was at {failures[0]}. "
                "loader.refresh() reads them again.",
                stacklevel=2,
            )
        return [as_values(column) for column in columns]
