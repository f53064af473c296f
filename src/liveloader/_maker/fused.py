"""Making batches from a recognised dataset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._adapters import Draws, Source
from .._keys import as_indices
from .._types import Array, Integers, Made, Maker, Task
from .buffers import BufferPool
from .samples import Reader, Reading


def _fill(
    source: Source, task: Task, size: int, buffers: BufferPool
) -> tuple[Integers, list[Array]] | None:
    """The rows of a task, padded to `size`, and an array of their values for each form.

    None if the keys are such that only the dataset itself can answer, or say what is wrong.
    """
    rows = task.keys if isinstance(task.keys, np.ndarray) else as_indices(task.keys)
    positions = as_indices(task.positions)
    if rows is None or positions is None or not len(rows):
        return None
    if size > len(rows):
        rows, positions = (np.pad(a, (0, size - len(a)), "edge") for a in (rows, positions))
    outs = [buffers.empty((len(rows), *form.shape), form.array_type) for form in source.forms]
    try:
        source.fill(rows, None, outs, Draws(task.seed, positions))
    except IndexError:
        return None
    return rows, outs


class FusedMaker:
    """Goes from the stored values straight to the collated batch."""

    def __init__(self, source: Source, buffers: BufferPool, as_written: Maker) -> None:
        self._source, self._buffers, self._as_written = source, buffers, as_written
        self._flat = source.layout == (None,) * len(source.forms)

    def __call__(self, task: Task) -> Made:
        filled = _fill(self._source, task, task.pad_to, self._buffers)
        if filled is None:
            return self._as_written(task)
        values = [form.batch(out) for form, out in zip(self._source.forms, filled[1], strict=True)]
        batch = values if self._flat else _collated(self._source.layout, iter(values))
        return Made(batch, len(task.keys))


def _collated(layout: Any, values: Iterator[Any]) -> Any:
    if layout is None:
        return next(values)
    if isinstance(layout, dict):
        return {name: _collated(part, values) for name, part in layout.items()}
    return [_collated(part, values) for part in layout]


def fused_reader(source: Source, buffers: BufferPool, as_written: Reader) -> Reader:
    """Does the fused part for the whole task, and leaves the user's steps to each sample."""

    def open_task(task: Task) -> Reading:
        filled = _fill(source, task, 0, buffers)
        if filled is None:
            return as_written(task)
        rows, outs = filled
        columns = [form.values(out) for form, out in zip(source.forms, outs, strict=True)]
        values = map(iter, zip(*columns, strict=True))
        items = list(zip(rows.tolist(), values, strict=True))
        return Reading(items, lambda item: source.sample(*item))

    return open_task
