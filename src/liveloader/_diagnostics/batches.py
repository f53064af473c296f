"""The probe for batches that cannot be collated, or that do not mix classes and files."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._tree.parts import file_of, part_finder
from .._tree.stored_fields import LABEL, key_of
from .._util.values import as_numbers
from .results import Finding
from .samples import UNEQUAL_SHAPES
from .subprocesses import describe
from .target import Target, within

_SECONDS = 0.7
_MAX_BATCHES = 200
_MAX_KEYS = 1000
_SHUFFLE = "Pass shuffle=True, or a sampler that mixes them."
_INTERLEAVE = "Interleave the sources, and shuffle in a buffer."


def check_batches(target: Target) -> Iterator[Finding]:
    labels: list[list[Any]] = []
    try:
        batches = itertools.islice(target.local_copy(), _MAX_BATCHES)
        for batch in within(batches, _SECONDS, at_least=3):
            labels.append(_labels_in(batch, target, is_batch=True))
    except Exception as error:
        message = f"Making batch {len(labels)} raised {describe(error)}."
        yield Finding("unreadable-sample", message, UNEQUAL_SHAPES)
    if not target.training:
        return
    everywhere = [label for batch in labels for label in batch]
    if target.is_indexed and everywhere:
        read = target.dataset.__getitem__
        everywhere = _sampled(target, lambda k: _labels_in(read(k), target, is_batch=False)[0])
    if _are_unmixed(labels, everywhere):
        remedy = _SHUFFLE if target.is_indexed else _INTERLEAVE
        message = "Most batches hold a single class, so each step pulls the model towards that one."
        yield Finding("sorted-labels", message, remedy)
    elif target.is_indexed:
        yield from _by_file(target)


def _by_file(target: Target) -> Iterator[Finding]:
    part_of = part_finder(target.dataset)

    def source(key: Any) -> Any:
        part = None if part_of is None else int(part_of(np.array([key]))[0])
        return file_of(target.dataset, key) or part

    groups = within(itertools.islice(target.groups(), _MAX_BATCHES), _SECONDS / 2, at_least=3)
    if _are_unmixed([list(map(source, keys)) for keys in groups], _sampled(target, source)):
        message = "Most batches come from a single file, or part of a ConcatDataset."
        remedy = f"{_SHUFFLE} liveloader's BlockShuffleSampler does so with few files open."
        yield Finding("sorted-labels", message, remedy)


def _sampled(target: Target, value_of: Callable[[Any], Any]) -> list[Any]:
    values = []
    for key in within(target.some_keys(_MAX_KEYS), _SECONDS / 2, at_least=16):
        with contextlib.suppress(Exception):  # `scan` reports unreadable samples
            values.append(value_of(key))
    return values


def _labels_in(value: Any, target: Target, *, is_batch: bool) -> list[Any]:
    """Return the class labels in a batch or sample, or an empty list if it has no label field."""
    field = target.options.label_field if target.is_liveloader else None
    if callable(getattr(type(value), "to_dict", None)):  # PyG's graphs
        value, field = value.to_dict(), field or "y"
    key = key_of(value, LABEL if field is None else field)
    if key is None:
        return []
    if isinstance(held := value[key], str):
        return [held]
    if isinstance(held, list | tuple) and all(isinstance(each, str) for each in held):
        return list(held)
    numbers = as_numbers(held)
    if numbers is not None and numbers.ndim == 1 + is_batch and _is_one_hot(numbers):
        numbers = np.asarray(numbers.argmax(-1))
    if numbers is None or numbers.size != max(numbers.shape[:1], default=1):
        return []
    return list(numbers.ravel().tolist())


def _is_one_hot(numbers: Any) -> bool:
    is_binary = np.isin(numbers, (0, 1)).all()
    return bool(is_binary and numbers.shape[-1] > 1 and (numbers.sum(-1) == 1).all())


def _are_unmixed(batches: Sequence[list[Any]], everywhere: Sequence[Any]) -> bool:
    """Return whether half of the batches hold a single value, and shuffling cannot explain that."""
    if not batches or not everywhere or not (size := len(batches[0])):
        return False
    chance = sum((count / len(everywhere)) ** size for count in Counter(everywhere).values())
    unmixed = sum(len(set(batch)) == 1 for batch in batches if len(batch) == size)
    return size > 1 and unmixed >= max(2, len(batches) / 2) and (4 * chance) ** unmixed < 1e-3
