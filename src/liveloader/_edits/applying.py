"""The application of a task's edits to the samples, before or after the dataset's transforms."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._tree.resolve import FILES, TENSORS, resolve
from .._types import Patch
from .._util.fields import INPUT, on_field, with_field
from .opened_files import opened_image, sample_with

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


class RawSample(NamedTuple):
    """A sample split before its transforms: `finish(read())` is what the dataset gives."""

    read: Callable[[], Any]
    steps: list[Callable[[Any], Any]]
    keeps_target: bool
    """Whether the steps leave field 1 alone."""
    source: Any
    """The dataset that `read` reads."""
    is_opened: bool = False
    """Whether `read` gives the image that `source` opens, and the step is all of its own code."""

    def finish(self, sample: Any) -> Any:
        for step in self.steps:
            sample = step(sample)
        return sample


def split_at_transform(dataset: Any, index: int, *, in_batches: bool = False) -> RawSample:
    """Split sample `index` before the first transform that the tree shows, or else at its image.

    With `in_batches`, the dataset's own code is its `__getitems__`, if it has one.
    """
    path, index = resolve(dataset).locate(index)
    holders = [node for node in reversed(path) if node.rule.transforms]
    source = path[-1].untransformed()
    if not holders and path[-1].owner not in (TENSORS, FILES):
        read = functools.partial(_read_alone, source, index, in_batches)
        step = functools.partial(sample_with, source, index, read)
        opened = functools.partial(opened_image, source, index)
        return RawSample(opened, [step], False, source, is_opened=True)
    steps, keeps_target = [], True
    for node in holders:
        for field, step in node.transforms():
            steps.append(on_field(field, step))
            keeps_target &= field == INPUT
    return RawSample(lambda: source[index], steps, keeps_target, source)


def _read_alone(dataset: Any, index: int, in_batches: bool) -> Any:
    if in_batches and getattr(dataset, "__getitems__", None):
        return read_samples(dataset, [index])[0]
    return dataset[index]


def read_samples(dataset: Any, keys: list[Any]) -> list[Any]:
    """Return what `__getitems__` gives, which for edits must be one sample for each key."""
    found = dataset.__getitems__(keys) if keys else []
    if not isinstance(found, list) or len(found) != len(keys):
        raise TypeError(
            f"Edits need __getitems__ to return a list of samples, but it returned a "
            f"{type(found).__name__}. Revert them, or join the samples in collate_fn."
        )
    return found


def transformed(dataset: Any, key: Any, before: RowEdits, *, in_batches: bool = False) -> Any:
    """Return the sample at `key`, with these edits put in before its transforms."""
    split = split_at_transform(dataset, key, in_batches=in_batches)
    return split.finish(overlaid(split.read, before))


def edited_sample(
    dataset: Any,
    key: Any,
    edits: RowEdits,
    read: Callable[[], Any],
    read_replaced: Callable[[], Any] | None = None,
    *,
    in_batches: bool = False,
) -> Any:
    """Return the sample at `key`, which `read` gives as the dataset has it.

    `read_replaced` may give it with its edits before the transform, in place of the dataset's code.
    """
    if before := [edit for edit in edits if edit[0].before_transform]:
        read = read_replaced or functools.partial(
            transformed, dataset, key, before, in_batches=in_batches
        )
    return overlaid(read, edits[len(before) :])
