"""The loader's editing methods, which check an edit in full before storing any of it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import IterableDataset

from .._compat.frames import warn_caller
from .._compat.torch_tensors import converted
from .._tree.parts import part_finder
from .._types import Array, Integers, Patch
from .._util.arrays import check_weights, numbers_of
from .._util.fields import TARGET, with_field
from .._util.keys import as_indices
from .._util.messages import name_key
from .._util.rng import fork_rng, mix, on_main_thread, seed_globals
from .._util.values import tree_map
from .applying import edited_sample, edits_by_row, overlaid, split_at_transform
from .freezing import freezing_warning
from .leaves import copy_on_cpu
from .mixing import SourceWeights, check_included, check_sources, is_mixture
from .probe import SampleProbe
from .schema import Schema, check_count, convert
from .store import LAYERS, Edits, Layer, Place
from .weights import Weights, is_weighted

_LAYERS: dict[str | None, tuple[Layer, ...]] = {
    None: LAYERS,
    "values": ("before", "after"),
    "labels": ("labels",),
    "exclusion": ("exclusion",),
}
Commit: TypeAlias = Callable[[], None]
_Request: TypeAlias = tuple[Any, ...]
"""`target_values` or `target_labels`, followed by its arguments other than the probe."""
_MAX_CHECKED_SINGLY = 256
_FETCH = -1
"""The number that takes the place of an epoch in the seeds of `fetch`."""


class EditScope(NamedTuple):
    """The dataset that a loader's edits concern, and where they are stored."""

    dataset: Any
    edits: Edits
    label_field: Any
    seed: int | None
    sampler: Any
    weights: Weights
    budget: Any = None
    """The `LiveBudget`, which refuses edits that make a sample too long for any batch."""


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
    if before and probe.opens_image():
        return _target_opened(probe, field)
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


def _target_opened(probe: SampleProbe, field: Any) -> EditTarget:
    """Return the target for the image that the dataset opens. `field` may name what it becomes."""
    schema, image_fields = probe.template(True, None).schema, probe.image_fields()
    if field is not None and probe.field(field, False) not in image_fields[:1]:
        raise ValueError(
            f"Before its transform, this dataset has only the image that it opens, which is not "
            f"field {field!r}. Leave field out to replace that image, or pass "
            "before_transform=False."
        )
    probe.check_reopens()

    def hidden(old: Place) -> bool:
        is_its_output = old.layer == "after" and old.field in (None, *image_fields)
        return old.layer == "before" or is_its_output

    return EditTarget(Place("before", None, schema), schema, probe, hidden)


def target_labels(probe: SampleProbe, label_field: Any) -> EditTarget:
    field = probe.label_field(label_field)
    if field is None:
        raise ValueError(
            "relabel cannot tell which field is the label: the samples are neither pairs nor dicts "
            "with just one of 'label', 'labels' and 'target'. Pass label_field= to the loader."
        )
    schema = probe.template(False, field).schema
    return EditTarget(Place("labels", field, schema), schema, probe, lambda p: p.layer == "labels")


class Editor:
    """A validator of edits against a sample of the dataset, or of each `ConcatDataset` part.

    The methods that edit only check, and return a function that stores the edit.
    """

    def __init__(self) -> None:
        self._fetches = itertools.count()
        self._has_warned = False
        self.forget()

    def forget(self) -> None:
        """Drop all that was learnt about the dataset, which may have changed."""
        self._targets: dict[tuple[int, _Request], EditTarget] = {}
        self._probes: dict[int, SampleProbe] = {}
        self._finder: list[Callable[[Integers], Integers] | None] = []

    def replace(
        self, scope: EditScope, given: Any, values: Any, field: Any, before: bool | None
    ) -> Commit:
        indices, length, single = _checked(scope, given, "replace")
        request = (target_values, scope.label_field, field, before)
        return self._put(scope, request, indices, [values] if single else values, length)

    def relabel(self, scope: EditScope, given: Any, labels: Any) -> Commit:
        indices, length, single = _checked(scope, given, "relabel")
        if single or getattr(labels, "ndim", None) == 0 or isinstance(labels, (int, float, str)):
            labels = [labels] * len(indices)
        return self._put(scope, (target_labels, scope.label_field), indices, labels, length)

    def _put(
        self, scope: EditScope, request: _Request, indices: Integers, values: Any, length: int
    ) -> Commit:
        check_count(values, len(indices))
        if not len(indices):
            return _nothing
        dataset, writes = scope.dataset, []
        for part, its_indices, its_values in self._by_part(dataset, indices, values):
            if (part, request) not in self._targets:
                near = int(its_indices[0])
                probe = self._probes.get(part) or SampleProbe(dataset, near)
                self._targets[part, request] = request[0](probe, *request[1:])
                self._probes[part] = probe  # only now: a refusal may be due to this very sample
                if request[0] is target_values:
                    self._warn_if_frozen(self._targets[part, request], near, *request[1::2])
            target = self._targets[part, request]
            try:
                writes.append((target, its_indices, target.convert(its_indices, its_values)))
            except (TypeError, ValueError):
                if len(its_indices) > _MAX_CHECKED_SINGLY:
                    raise
                writes += _one_by_one(dataset, request, its_indices, its_values)

        for target, its_indices, arrays in writes if scope.budget is not None else ():
            rows, place = np.arange(len(its_indices)), target.place
            patch = Patch(place.layer == "before", place.field, target.schema, rows, rows, arrays)
            scope.budget.check_replacement(its_indices, patch)

        def commit() -> None:
            with scope.edits.lock:
                for target, its_indices, arrays in writes:
                    scope.edits.put(target.place, its_indices, arrays, length, target.hidden)

        return commit

    def _warn_if_frozen(
        self, target: EditTarget, index: int, label_field: Any, before: bool | None
    ) -> None:
        """Warn, once per loader, if values freeze augmentation without being meant as final."""
        if self._has_warned or not (before is None or before):
            return
        probe, field = target.probe, target.place.field
        if not before and field is not None and field == probe.label_field(label_field):
            return
        if warning := freezing_warning(probe.dataset, index, field, bool(before)):
            self._has_warned = True
            warn_caller(warning)

    def _by_part(
        self, dataset: Any, indices: Integers, values: Any
    ) -> list[tuple[int, Integers, Any]]:
        self._finder = self._finder or [part_finder(dataset)]
        if (part_of := self._finder[0]) is None:
            return [(0, indices, values)]
        parts = part_of(indices)
        order = parts.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(parts[order])) + 1)
        return [(int(parts[rows[0]]), indices[rows], _picked(values, rows)) for rows in groups]

    def exclude(self, scope: EditScope, given: Any) -> Commit:
        indices, length, _ = _checked(scope, given, "exclude")
        return functools.partial(scope.edits.exclude, indices, length) if len(indices) else _nothing

    def revert(self, scope: EditScope, given: Any, what: str | None) -> Commit:
        if what not in _LAYERS:
            raise ValueError(f"what should be one of {list(_LAYERS)}, but got {what!r}")
        indices = _checked(scope, given, "revert", or_below=scope.edits.length)[0]
        if scope.budget is not None:
            scope.budget.check_revert(scope.edits, indices, _LAYERS[what])
        return functools.partial(scope.edits.revert, indices, _LAYERS[what])

    def reweight(self, scope: EditScope, given: Any, weights: Any) -> Commit:
        sampler = scope.sampler
        if not is_weighted(sampler):
            raise TypeError(
                f"reweight needs torch's WeightedRandomSampler, but this loader has a "
                f"{type(sampler).__name__}. Pass sampler=WeightedRandomSampler(weights, count)."
            )
        indices = _checked(scope, given, "reweight")[0]
        numbers = numbers_of(weights)
        if numbers.dtype.kind not in "biuf":
            raise TypeError(f"weights should be real numbers, but got {name_key(weights)}")
        if numbers.ndim and numbers.shape not in ((len(indices),), (len(indices), 1)):
            raise ValueError(f"got {len(indices)} indices but weights of shape {numbers.shape}")
        if not len(indices):
            return _nothing
        if (last := indices.max()) >= len(sampler.weights):
            raise IndexError(f"index {last} is beyond the sampler's {len(sampler.weights)} weights")
        numbers = np.broadcast_to(numbers.reshape(-1).astype(np.float64), indices.shape)
        check_weights(numbers, "weights", indices, all_of_them=False)
        excluded = scope.edits.excluded()
        return functools.partial(scope.weights.put, sampler, indices, numbers, excluded)

    def remix(self, scope: EditScope, weights: SourceWeights) -> Commit:
        if not is_mixture(scope.sampler):
            raise TypeError(
                f"remix needs a MixtureSampler, but this loader has a "
                f"{type(scope.sampler).__name__}. Pass sampler=MixtureSampler(dataset, weights), "
                "with batch_size= and no wrapper around it."
            )
        check_sources(weights, scope.sampler.cumulative_sizes)
        check_included(weights, scope.sampler.cumulative_sizes, scope.edits)
        return functools.partial(setattr, scope.weights.mixing, "weights", tuple(weights))

    def fetch(self, scope: EditScope, given: Any, before: bool, edited: bool) -> list[Any]:
        indices = _checked(scope, given, "fetch")[0]
        if scope.seed is None or not on_main_thread():
            return self._fetch(scope, indices, before, edited)
        with fork_rng():
            seed_globals(mix(scope.seed, _FETCH, next(self._fetches)))
            return self._fetch(scope, indices, before, edited)

    def _fetch(self, scope: EditScope, indices: Integers, before: bool, edited: bool) -> list[Any]:
        dataset = scope.dataset
        edits = edits_by_row(scope.edits.patches(indices)) if edited else {}
        samples = []
        for row, index in enumerate(indices.tolist()):
            own = edits.get(row, ())
            if before:
                split = split_at_transform(dataset, index)
                sample = overlaid(split.read, [edit for edit in own if edit[0].before_transform])
                for patch, number in own if split.keeps_target else ():
                    if patch.field == TARGET and isinstance(sample, tuple):
                        sample = with_field(sample, TARGET, patch.value(number))
            else:
                read = functools.partial(dataset.__getitem__, index)
                sample = edited_sample(dataset, index, own, read)
            samples.append(detached(sample))
        return samples


def _nothing() -> None:
    pass


def _checked(
    scope: EditScope, given: Any, action: str, or_below: int = 0
) -> tuple[Integers, int, bool]:
    """Return the checked indices, the dataset's length, and whether a bare index was given."""
    dataset: Any = scope.dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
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
    if np.count_nonzero(outside := indices.view(np.uint64) >= max(length, or_below)):
        index = indices[outside][0]
        raise IndexError(f"index {index} is out of range for a dataset of {length} samples")
    return indices, length, single


def _one_by_one(
    dataset: Any, request: _Request, indices: Integers, values: Any
) -> Iterator[tuple[EditTarget, Integers, list[Array]]]:
    """Check each value against its own sample, in case the dataset's samples are not all alike."""
    for row in np.arange(len(indices))[:, None]:
        target: EditTarget = request[0](SampleProbe(dataset, int(indices[row[0]])), *request[1:])
        yield target, indices[row], target.convert(indices[row], _picked(values, row))


def _picked(values: Any, rows: Integers) -> Any:
    if isinstance(values, Mapping):
        return {key: _picked(batch, rows) for key, batch in values.items()}
    return values[rows] if hasattr(values, "ndim") else [values[row] for row in rows]


def detached(value: Any, *, to_cpu: bool = False) -> Any:
    """Return a copy that shares no tensor, array or image with the dataset."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return converted(leaf, copy_on_cpu if to_cpu else lambda each: each.clone(), deep=True)
        copies = isinstance(leaf, np.ndarray) or str(type(leaf).__module__).startswith("PIL.")
        return leaf.copy() if copies else leaf

    # The copy of any other mapping may write through to the original, or to a file.
    return tree_map(copied, value, lambda v: isinstance(v, Mapping) and not isinstance(v, dict))
