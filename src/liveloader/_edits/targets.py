"""The rules for which column an edit goes to, and which older edits it removes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._types import Array, Integers
from .probe import SampleProbe
from .schema import Schema, convert
from .store import Place


class EditTarget(NamedTuple):
    """The destination of one kind of edit, found once because training may edit at every step."""

    place: Place
    schema: Schema
    probe: SampleProbe
    hidden: Callable[[Place], bool]
    """A test of whether an older edit would be applied over this one."""

    def convert(self, indices: Integers, values: Any) -> list[Array]:
        arrays = convert(self.schema, values)
        self.probe.check_shapes(self.place.layer == "before", self.place.field, indices, arrays)
        return arrays


def target_values(
    probe: SampleProbe, label_field: Any, field: Any, before: bool | None
) -> EditTarget:
    field = probe.field(field, bool(before))
    is_label = field is not None and field == probe.label_field(label_field)
    if before is None and not is_label and (step := probe.random_step()):
        raise ValueError(
            f"This dataset is augmented at random ({step}), so say where the values go. With "
            "before_transform=True they are what fetch(before_transform=True) returns, and keep "
            "being augmented. With False they are delivered as given."
        )
    aligned = not before or probe.keeps_fields()

    def hidden(old: Place) -> bool:
        same = field is None or old.field == field
        if old.layer == "labels":
            return same and aligned
        if old.layer == "after":
            return same or (bool(before) and (old.field is None or not aligned))
        return old.layer == "before" and same and (bool(before) or field is None)

    schema = probe.template(bool(before), field).schema
    place = Place("before" if before else "after", field, schema)
    return EditTarget(place, schema, probe, hidden)


def target_labels(probe: SampleProbe, label_field: Any) -> EditTarget:
    field = probe.label_field(label_field)
    if field is None:
        raise ValueError(
            "relabel cannot tell which field is the label: the samples are neither pairs nor dicts "
            "with just one of 'label', 'labels' and 'target'. Pass label_field= to the loader."
        )
    schema = probe.template(False, field).schema
    return EditTarget(Place("labels", field, schema), schema, probe, lambda p: p.layer == "labels")
