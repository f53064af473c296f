"""Where an edit goes, and which older ones it puts an end to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._types import Array, Integers
from .probe import SampleProbe
from .schema import Template
from .store import Place


class EditTarget(NamedTuple):
    """Worked out once for each kind of edit, since training may make one at every step."""

    place: Place
    template: Template
    probe: SampleProbe
    hidden: Callable[[Place], bool]
    """Whether an older edit would be applied over this one."""

    def convert(self, indices: Integers, values: Any) -> list[Array]:
        arrays = self.template.convert(values)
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

    template = probe.template(bool(before), field)
    place = Place("before" if before else "after", field, template.schema)
    return EditTarget(place, template, probe, hidden)


def target_labels(probe: SampleProbe, label_field: Any) -> EditTarget:
    field = probe.label_field(label_field)
    if field is None:
        raise ValueError(
            "relabel cannot tell which field is the label: the samples are neither pairs nor dicts "
            "with just one of 'label', 'labels' and 'target'. Pass label_field= to the loader."
        )
    template = probe.template(False, field)
    place = Place("labels", field, template.schema)
    return EditTarget(place, template, probe, lambda old: old.layer == "labels")
