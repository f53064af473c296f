"""Checking a caller's edits in full, and only then storing them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import _DatasetKind

from .._adapters import open_sample
from .._edits import Edits, Layer, Place, Template
from .._fields import TARGET, with_field
from .._keys import as_indices
from .._maker import edited_sample, edits_by_row, overlaid
from .._messages import name_key
from .._types import Integers
from .templates import Templates

if TYPE_CHECKING:
    from .loader import DataLoader

_LAYERS: dict[str | None, tuple[Layer, ...]] = {
    None: ("before", "after", "labels", "exclusion"),
    "values": ("before", "after"),
    "labels": ("labels",),
    "exclusion": ("exclusion",),
}


class _Aim(NamedTuple):
    """Where edits of one kind go. Worked out once, since training may edit at every step."""

    place: Place
    template: Template
    templates: Templates
    hidden: Callable[[Place], bool]
    """Whether an older edit would be applied over such a one."""


def _put(edits: Edits, aim: _Aim, indices: Integers, values: Any, length: int) -> None:
    place, template, templates, hidden = aim
    arrays = template.convert(values, len(indices))
    templates.check_shapes(place.layer == "before", place.field, indices, arrays)
    edits.put(place, indices, arrays, length, hidden)


class Editor:
    def __init__(self) -> None:
        self._templates: Templates | None = None
        self._aims: dict[object, _Aim] = {}

    def forget(self) -> None:
        """The dataset may have changed."""
        self._templates, self._aims = None, {}

    def templates(self, loader: DataLoader[Any]) -> Templates:
        templates = self._templates = self._templates or Templates(loader.dataset)
        return templates

    def replace(
        self, loader: DataLoader[Any], given: Any, values: Any, field: Any, before: bool | None
    ) -> None:
        indices, length, single = _checked(loader, given, "replace")
        values = [values] if single else values
        if not _is_empty(indices, values):
            key = (field, type(field), before, loader.label_field)
            aim = self._aims.get(key) or self._aim_values(loader, field, before, int(indices[0]))
            self._aims[key] = aim
            _put(loader.edits, aim, indices, values, length)

    def relabel(self, loader: DataLoader[Any], given: Any, labels: Any) -> None:
        indices, length, single = _checked(loader, given, "relabel")
        dimensions = getattr(labels, "ndim", None)
        if single or dimensions == 0 or isinstance(labels, (int, float, str)):
            labels = [labels] * len(indices)
        if not _is_empty(indices, labels):
            key = loader.label_field
            aim = self._aims.get(key) or self._aim_labels(loader, int(indices[0]))
            self._aims[key] = aim
            _put(loader.edits, aim, indices, labels, length)

    def _aim_values(
        self, loader: DataLoader[Any], field: Any, before: bool | None, near: int
    ) -> _Aim:
        templates = self.templates(loader)
        field = templates.field(field, bool(before), near)
        label = templates.label_field(loader.label_field, near)
        if before is None and (field is None or field != label) and templates.random_step(near):
            raise ValueError(
                f"This dataset is augmented at random ({templates.random_step(near)}), so say "
                "where the values go. With before_transform=True they are what fetch("
                "before_transform=True) returns, and keep being augmented. With False they are "
                "delivered as given."
            )

        # Before the transform, only a tuple's fields are known to come out in their own places.
        aligned = not before or (
            isinstance(templates.sample(True, near), tuple)
            and open_sample(loader.dataset, near).keeps_target
        )

        def hidden(old: Place) -> bool:
            same = field is None or old.field == field
            if old.layer == "labels":
                return same and aligned
            if old.layer == "after":
                return same or (bool(before) and (old.field is None or not aligned))
            return old.layer == "before" and same and (bool(before) or field is None)

        template = templates.template(bool(before), field, near)
        place = Place("before" if before else "after", field, template.schema)
        return _Aim(place, template, templates, hidden)

    def _aim_labels(self, loader: DataLoader[Any], near: int) -> _Aim:
        templates = self.templates(loader)
        field = templates.label_field(loader.label_field, near)
        if field is None:
            raise ValueError(
                "relabel cannot tell which field is the label: the samples are neither pairs nor "
                "dicts with just one of 'label', 'labels' and 'target'. Pass label_field= to the "
                "loader."
            )
        template = templates.template(False, field, near)
        place = Place("labels", field, template.schema)
        return _Aim(place, template, templates, lambda old: old.layer == "labels")

    def exclude(self, loader: DataLoader[Any], given: Any) -> None:
        indices, length, _ = _checked(loader, given, "exclude")
        if len(indices):
            loader.edits.exclude(indices, length)

    def revert(self, loader: DataLoader[Any], given: Any, what: str | None) -> None:
        if what not in _LAYERS:
            raise ValueError(f"what should be one of {list(_LAYERS)}, but got {what!r}")
        loader.edits.revert(_checked(loader, given, "revert")[0], _LAYERS[what])

    def fetch(self, loader: DataLoader[Any], given: Any, before: bool, edited: bool) -> list[Any]:
        indices, dataset = _checked(loader, given, "fetch")[0], loader.dataset
        edits = edits_by_row(loader.edits.patches(indices)) if edited else {}
        samples = []
        for row, index in enumerate(indices.tolist()):
            own = edits.get(row, ())
            if before:
                opened = open_sample(dataset, index)
                sample = overlaid(opened.read, [edit for edit in own if edit[0].before_transform])
                for patch, number in own if opened.keeps_target else ():
                    if patch.field == TARGET and isinstance(sample, tuple):
                        sample = with_field(sample, TARGET, patch.value(number))
            else:
                read = functools.partial(dataset.__getitem__, index)
                sample = edited_sample(dataset, index, own, read)
            samples.append(_detached(sample))
        return samples


def _checked(loader: DataLoader[Any], given: Any, action: str) -> tuple[Integers, int, bool]:
    """The indices; the dataset's length; and whether a single index was given, in no list."""
    dataset: Any = loader.dataset
    if loader._dataset_kind == _DatasetKind.Iterable or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{action} goes by index, so it needs a map-style dataset with a length, which a "
            f"{type(dataset).__name__} is not. Change the dataset itself, between epochs."
        )
    indices, single = as_indices(given), False
    if indices is None:
        single = isinstance(given, int) or getattr(given, "ndim", None) == 0
        if single or (isinstance(given, Iterable) and not hasattr(given, "ndim")):
            given = [given] if single else list(given)
            indices = as_indices(given)
    if indices is None and hasattr(given, "__len__") and not len(given):
        indices = np.empty(0, np.int64)
    if indices is None:
        raise TypeError(
            f"{action} takes a flat sequence of integer indices, but got {name_key(given)}. "
            "For a mask, pass info.indices[mask]."
        )
    length = len(dataset)
    if np.count_nonzero(outside := indices.view(np.uint64) >= length):
        index = indices[outside][0]
        raise IndexError(f"index {index} is out of range for a dataset of {length} samples")
    return indices, length, single


def _is_empty(indices: Integers, values: Any) -> bool:
    if not len(indices) and not isinstance(values, Mapping) and len(values):
        raise ValueError(f"got 0 indices but {len(values)} values")
    return not len(indices)


def _detached(value: Any) -> Any:
    """A sample that shares no tensor or array with the dataset, so the caller may change it."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict | list):
        value = copy.copy(value)
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _detached(value[key])
        return value
    if isinstance(value, tuple):
        values = tuple(map(_detached, value))
        return type(value)(*values) if hasattr(value, "_fields") else values
    return value.copy() if isinstance(value, np.ndarray) else value
