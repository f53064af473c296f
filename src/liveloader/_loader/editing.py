"""Checking a caller's edits in full, and only then storing them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from .._adapters import open_sample
from .._edits import Layer, Place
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


class Editor:
    def __init__(self) -> None:
        self._templates: Templates | None = None

    def forget(self) -> None:
        """The dataset may have changed."""
        self._templates = None

    def templates(self, loader: DataLoader[Any]) -> Templates:
        templates = self._templates = self._templates or Templates(loader.dataset)
        return templates

    def replace(
        self, loader: DataLoader[Any], given: Any, values: Any, field: Any, before: bool | None
    ) -> None:
        indices, length, single = _checked(loader, given, "replace")
        values = [values] if single else values
        if _is_empty(indices, values):
            return
        templates, near = self.templates(loader), int(indices[0])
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
            """Whether an older edit would be applied over this one."""
            same = field is None or old.field == field
            if old.layer == "labels":
                return same and aligned
            if old.layer == "after":
                return same or (bool(before) and (old.field is None or not aligned))
            return old.layer == "before" and same and (bool(before) or field is None)

        self._put(loader, "before" if before else "after", field, indices, values, length, hidden)

    def relabel(self, loader: DataLoader[Any], given: Any, labels: Any) -> None:
        indices, length, single = _checked(loader, given, "relabel")
        if single or isinstance(labels, int | float | str | np.generic):
            labels = [labels] * len(indices)
        elif getattr(labels, "ndim", None) == 0:
            labels = torch.as_tensor(labels).expand(len(indices))
        if _is_empty(indices, labels):
            return
        field = self.templates(loader).label_field(loader.label_field, int(indices[0]))
        if field is None:
            raise ValueError(
                "relabel cannot tell which field is the label: the samples are neither pairs nor "
                "dicts with just one of 'label', 'labels' and 'target'. Pass label_field= to the "
                "loader."
            )
        self._put(loader, "labels", field, indices, labels, length, lambda p: p.layer == "labels")

    def _put(
        self,
        loader: DataLoader[Any],
        layer: Layer,
        field: Any,
        indices: Integers,
        values: Any,
        length: int,
        hidden: Any,
    ) -> None:
        templates, before = self.templates(loader), layer == "before"
        template = templates.template(before, field, int(indices[0]))
        arrays = template.convert(values, len(indices))
        templates.check_shapes(before, field, indices, arrays)
        loader.edits.put(Place(layer, field, template.schema), indices, arrays, length, hidden)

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
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{action} goes by index, so it needs a map-style dataset with a length, which a "
            f"{type(dataset).__name__} is not. Change the dataset itself, between epochs."
        )
    single = isinstance(given, int | np.generic) or getattr(given, "ndim", None) == 0
    if single:
        given = [given]
    elif not isinstance(given, torch.Tensor | np.ndarray | range) and hasattr(given, "__iter__"):
        given = list(given)
    indices = as_indices(given)
    if indices is None and hasattr(given, "__len__") and not len(given):
        indices = np.empty(0, np.int64)
    if indices is None:
        raise TypeError(
            f"{action} takes a flat sequence of integer indices, but got {name_key(given)}. "
            "For a mask, pass info.indices[mask]."
        )
    length = len(dataset)
    if len(indices) and indices.view(np.uint64).max() >= length:
        index = indices[indices.view(np.uint64) >= length][0]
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
