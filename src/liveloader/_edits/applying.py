"""The application of a task's edits to the samples that are read for it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._tree.split_transform import split_at_transform
from .._types import Patch
from .._util.fields import with_field

RowEdits: TypeAlias = Sequence[tuple[Patch, int]]
"""The patches that cover one sample, in the order in which they apply, with its place in each."""


def edits_by_row(patches: Sequence[Patch]) -> dict[int, RowEdits]:
    rows = defaultdict(list)
    for patch in patches:
        for number, row in enumerate(patch.rows.tolist()):
            rows[row].append((patch, number))
    return dict(rows)


def overlaid(read: Callable[[], Any], edits: RowEdits) -> Any:
    """Return `read()` with the edits applied. A sample replaced whole may be broken: skip it."""
    sample = None if edits and edits[0][0].field is None else read()
    for patch, number in edits:
        try:
            sample = with_field(sample, patch.field, patch.value(number))
        except (TypeError, IndexError):
            raise TypeError(
                f"Field {patch.field!r} of this sample is edited, but it has no such field. The "
                "edit was made for other samples: revert it."
            ) from None
    return sample


def needs_sample(edits: RowEdits) -> bool:
    """Return whether `edited_sample` will call its `read`."""
    return not any(patch.before_transform or patch.field is None for patch, _ in edits)


def is_replaced_whole(edits: RowEdits) -> bool:
    """Return whether the dataset need not be asked for the sample at all."""
    return any(patch.field is None for patch, _ in edits)


def transformed(dataset: Any, key: Any, before: RowEdits) -> Any:
    """Return the sample at `key`, with these edits put in before its transforms."""
    split = split_at_transform(dataset, key)
    return split.finish(overlaid(split.read, before))


def edited_sample(
    dataset: Any,
    key: Any,
    edits: RowEdits,
    read: Callable[[], Any],
    read_replaced: Callable[[], Any] | None = None,
) -> Any:
    """Return the sample at `key`, which `read` gives as the dataset has it.

    `read_replaced` may give it with its edits before the transform, in place of the dataset's code.
    """
    if before := [edit for edit in edits if edit[0].before_transform]:
        read = read_replaced or functools.partial(transformed, dataset, key, before)
    return overlaid(read, edits[len(before) :])
