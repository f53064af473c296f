"""The check that a field's position means the same in a dataset's records and its samples."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._compat.frames import warn_caller
from .._tree.field_values import factorize
from .._tree.private_generators import preserve_private_generators
from .._tree.stored_fields import CAMERA, Relabelling, stored_values
from .._types import Array
from .._util.messages import name_key
from .._util.rng import preserve_rng
from .._util.values import as_numbers, digest, leaves

_GROUPS = 4
_AS_STORED = Relabelling(exact=False)


def warn_if_ambiguous(dataset: Any, name: str, position: int, values: Array, wanted: Array) -> None:
    """Warn if a few samples fall into other groups at `position` than the records' `values` do.

    Groups are compared, and not values, because many datasets renumber their labels on reading.
    `wanted` marks the samples that may be read.
    """
    has_records = stored_values(dataset, CAMERA, _AS_STORED) is not None
    if isinstance(dataset, list | tuple) or not has_records:
        return
    with preserve_rng(), preserve_private_generators(dataset):
        found = dict(_read(dataset, position, _indices_to_compare(values, wanted)))
    marks = {index: _mark(value) for index, value in found.items()}
    if (pair := _disagreement(values, marks)) is None:
        return
    first, second = pair
    message = (
        f"{name}={position} is read from the records of {type(dataset).__name__}, but its samples "
        f"hold something else at that position. At the indices {first} and {second}, the records "
        f"have {_shown(values[first])} and {_shown(values[second])}, and the samples "
        f"{_shown(found[first])} and {_shown(found[second])}. "
    )
    if (other := _position_in_records(dataset, marks)) is not None:
        message += f"What the samples hold there is at position {other} of the records. "
    remedy = f"pass {name}= a list of the values that you mean, one for each sample"
    warn_caller(f"{message}To leave no doubt, {remedy}.")


def _indices_to_compare(values: Array, wanted: Array) -> list[int]:
    """Return the first, middle and last index of a few groups, which other fields seldom match."""
    rows = np.flatnonzero(wanted)
    codes = factorize(values[rows])[0]
    chosen = dict.fromkeys(codes[:: max(1, len(rows) // (8 * _GROUPS)) | 1].tolist())
    spread = list(chosen)[:: max(1, len(chosen) // _GROUPS)][:_GROUPS]
    groups = (rows[codes == code] for code in spread)
    return sorted({int(group[place]) for group in groups for place in (0, len(group) // 2, -1)})


def _read(dataset: Any, position: int, indices: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """Yield each readable sample's index and its value at `position`, if it has one."""
    for index in indices:
        with contextlib.suppress(Exception):  # a bad sample is the loader's to report
            if isinstance(sample := dataset[index], tuple | list):
                yield index, sample[position]


def _mark(value: Any) -> tuple[int, list[str]]:
    """Return a fingerprint that is equal for equal values of any type."""
    return digest(value), [repr(leaf) for _, leaf in leaves(value) if as_numbers(leaf) is None]


def _disagreement(values: Array, marks: dict[int, Any]) -> tuple[int, int] | None:
    """Find two indices that are alike in the records but not in the samples, or the reverse."""
    codes = dict(zip(marks, factorize(values[list(marks)])[0].tolist(), strict=True))
    for first, second in itertools.combinations(marks, 2):
        if (codes[first] == codes[second]) != (marks[first] == marks[second]):
            return first, second
    return None


def _position_in_records(dataset: Any, marks: dict[int, Any]) -> int | None:
    """Return the position, after the paths, at which the records hold the samples' values."""
    position = 1
    while (values := stored_values(dataset, position, _AS_STORED)) is not None:
        if _disagreement(values, marks) is None:
            return position
        position += 1
    return None


def _shown(value: Any) -> str:
    numbers = as_numbers(value)
    if numbers is None:
        return name_key(value)
    return repr(numbers.item()) if numbers.size == 1 else f"<values of shape {numbers.shape}>"
