"""Finding the labels and other small fields of a dataset without reading its samples."""

from __future__ import annotations

import contextlib
import enum
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import TensorDataset

from .._types import Array
from .._util.fields import TARGET
from .._util.rng import preserve_rng
from .field_values import as_values, factorize, is_same, joined
from .nodes import Concat, Map, Node, Select, Zip
from .resolve import resolve_by_class

_LABEL_KEYS = ("label", "labels", "target")


class _Role(enum.Enum):
    """A field that goes by its meaning, and not by a position or a key."""

    LABEL = 1
    CAMERA = 2


LABEL, CAMERA = _Role.LABEL, _Role.CAMERA


class Relabelling(NamedTuple):
    """The way labels pass through a `target_transform`, which is called for distinct ones only."""

    exact: bool = True
    """Whether a transform that raises or is random makes the labels unknown, or is skipped."""
    unchanged: tuple[Any, ...] = ()
    """The labels that no transform is applied to."""

    def __call__(self, transform: Callable[[Any], Any], labels: Array) -> Array | None:
        codes, count = factorize(labels)
        examples = np.empty(count, np.int64)
        examples[codes] = np.arange(len(codes))
        distinct = labels[examples].tolist()
        with contextlib.suppress(Exception), preserve_rng():
            first, second = (
                as_values(
                    [label if label in self.unchanged else transform(label) for label in distinct]
                )
                for _ in range(2)
            )
            if is_same(first, second):
                return first[codes]
        return None if self.exact else labels


def stored_values(dataset: Any, field: Any, relabelling: Relabelling) -> Array | None:
    """Return the values of `field` for all samples, or None if only reading them could tell."""
    return _values(resolve_by_class(dataset), field, relabelling)


def _values(node: Node, field: Any, relabelling: Relabelling) -> Array | None:
    values = _untransformed_values(node, field, relabelling)
    if values is None or len(values) != len(node.dataset):
        return None
    transform = getattr(node.dataset, node.rule.transforms.get(TARGET, "target_transform"), None)
    if transform is None or field not in (LABEL, TARGET):
        return values
    return relabelling(transform, values)


def _untransformed_values(node: Node, field: Any, relabelling: Relabelling) -> Array | None:
    dataset = node.dataset
    reader = getattr(getattr(type(dataset), "__getitem__", None), "__module__", None)
    if reader == "torchvision.datasets.folder" and field in (LABEL, 1):
        return _of_samples(dataset.samples, field)  # its `targets` are a copy, which goes stale
    if field is LABEL and (targets := _targets(dataset)) is not None:
        return as_values(targets)
    if hasattr(type(dataset), "_stored_values"):  # a FileDataset
        values: Array | None = dataset._stored_values(
            field, lambda samples: stored_values(samples, field, relabelling)
        )
        return values
    if isinstance(node, Map | Select | Concat):
        found = [_values(child, field, relabelling) for child in node.children()]
        if len(parts := [part for part in found if part is not None]) < len(found):
            return None
        if isinstance(node, Select):
            return parts[0][as_values(node.indices)]
        return joined(parts) if isinstance(node, Concat) else parts[0]
    if isinstance(node, Zip) or isinstance(dataset, TensorDataset):
        columns = node.inner if isinstance(node, Zip) else dataset.tensors
        key = key_of(columns, field)
        held = key is not None and isinstance(columns[key], Tensor | np.ndarray | list | tuple)
        return as_values(columns[key]) if held else None
    if isinstance(dataset, list | tuple):
        return _of_samples(dataset, field)
    for name in ("data", "dataset"):  # where re-identification libraries keep their records
        records = getattr(dataset, name, None)
        if isinstance(records, list | tuple) and records and _is_record(records[0]):
            return _of_samples(records, field)
    return None


def _targets(dataset: Any) -> Any:
    of_torchvision = any(kind.__module__.startswith("torchvision.") for kind in type(dataset).mro())
    for name in ("targets", "labels", "_labels") if of_torchvision else ("targets",):
        targets = getattr(dataset, name, None)
        if hasattr(targets, "__len__") and len(targets) == len(dataset):  # type: ignore[arg-type]
            return None if isinstance(targets, Mapping) else targets
    return None


def _of_samples(samples: Sequence[Any], field: Any) -> Array | None:
    key = key_of(samples[0], field) if samples else None
    return None if key is None else as_values(map(operator.itemgetter(key), samples))


def label_key(sample: Any) -> Any:
    """Return 1 for a pair, the one usual name of a label for a mapping, and otherwise None."""
    if isinstance(sample, Mapping):
        found = [key for key in _LABEL_KEYS if key in sample]
        return found[0] if len(found) == 1 else None
    return TARGET if isinstance(sample, tuple | list) and len(sample) == 2 else None


def key_of(sample: Any, field: Any) -> Any:
    """Return the position or key at which samples like this one hold `field`, or None."""
    if isinstance(field, _Role):
        return field.value if _is_record(sample) else label_key(sample) if field is LABEL else None
    if isinstance(sample, Mapping):
        return field if field in sample else None
    if not isinstance(sample, tuple | list):
        return None
    if field in (names := getattr(sample, "_fields", ())):
        return names.index(field)
    return field if isinstance(field, int) and -len(sample) <= field < len(sample) else None


def _is_record(value: Any) -> bool:
    """Return whether a value is torchreid's `(path, person, camera, ...)`, or a video's."""
    if not isinstance(value, tuple | list) or len(value) < 3:
        return False
    path = value[0][0] if isinstance(value[0], tuple | list) and value[0] else value[0]
    return isinstance(path, str | os.PathLike)
