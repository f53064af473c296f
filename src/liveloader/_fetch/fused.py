"""The fetcher and the reader that bypass `__getitem__` for a recognised dataset."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._edits.applying import transformed
from .._tree.identify import Unrecognised
from .._types import Array, FetchResult, Integers, NeedsCaller, Patch, Task, listed
from .._util.fields import only_fields
from .._util.keys import as_indices
from .._util.rng import WorkerThread, on_main_thread
from .buffers import BufferPool
from .per_sample import FetchOptions, Reading, SampleFetcher
from .sources.base import Draws, Input, Source

_LARGE_ROW = 8 << 10
_BYTE = np.dtype(np.uint8)
_Filled = tuple[Integers, Draws, list[Any]]
"""A task's dataset indices, its random draws, and an array for each leaf of the samples."""


def _fill(
    source: Source,
    task: Task,
    size: int,
    buffers: BufferPool,
    wanted: Sequence[int] | None = None,
    in_bytes: Collection[int] = (),
) -> _Filled | None:
    """Read a task's `wanted` leaves into arrays of at least `size` rows. Other leaves get None.

    The leaves `in_bytes` stop short of the steps that `source.remainders` gives for them.
    Return None if only the dataset itself can answer for these keys, or say what is wrong.
    """
    rows = task.keys if isinstance(task.keys, np.ndarray) else as_indices(task.keys)
    positions = as_indices(task.positions)
    if rows is None or positions is None or not len(rows):
        return None
    count = len(rows)
    outs: list[Any] = [None] * len(source.specs)
    for number in range(len(outs)) if wanted is None else wanted:
        spec = source.specs[number]
        array_type = _BYTE if number in in_bytes else spec.array_type
        outs[number] = buffers.empty((max(count, size), *spec.shape), array_type)
    real = [None if out is None else out[:count] for out in outs] if size else outs
    draws = Draws(task.seed, positions, {}, None, task.dataset_epochs, [])
    try:
        if task.filler is None:
            source.fill(rows, None, real, draws)
        else:
            task.filler(source, rows, outs, draws)
    except IndexError:
        return None
    return rows, draws, outs


class FusedFetcher:
    """A fetcher that goes from the stored values straight to the collated batch."""

    def __init__(
        self,
        source: Source,
        fields: Sequence[Any] | None,
        buffers: BufferPool,
        by_sample: SampleFetcher,
        *,
        has_steps: bool,
    ) -> None:
        self._has_steps = has_steps
        """Whether there are transforms. Without any, the positions make no difference."""
        self._source, self._buffers, self._by_sample = source, buffers, by_sample
        self._leaves = _leaves_by_field(source.layout)
        self._layout = source.layout if fields is None else only_fields(source.layout, fields)
        self._wanted = [number for field in fields or [None] for number in self._leaves[field]]
        has_strings = any(spec.array_type.hasobject for spec in source.specs)
        self._flat = self._layout == (None,) * len(self._wanted) and not has_strings
        specs = [source.specs[number] for number in self._wanted]
        self._row_bytes = sum(math.prod(spec.shape) * spec.array_type.itemsize for spec in specs)

    def stacks(self) -> bool:
        """Return whether torch's collation of these values would give what this gives."""
        return all(self._source.specs[number].stacks() for number in self._wanted)

    def __call__(self, task: Task) -> FetchResult:
        if task.is_isolated:
            return self._fall_back(task)
        try:
            filled = self.fill(task)
        except self._by_sample.options.tolerated_errors():
            return self._fall_back(task._replace(is_isolated=True))
        if filled is None or filled[1].failures:
            return self._fall_back(task)
        rows, draws, outs = filled
        try:
            for patch in task.patches:
                _apply(self._source, self._leaves, patch, filled, self._replace)
        except (Unrecognised, IndexError):
            return self._fall_back(task)
        if draws.failures:
            return self._fall_back(task)
        if task.pad_to > len(rows):
            for number in self._wanted:
                outs[number][len(rows) :] = outs[number][len(rows) - 1]
        return self._result(outs, slice(None), task)

    def fill(self, task: Task) -> _Filled | None:
        """Read a task into arrays, and never fall back on the dataset's own code."""
        leaves = self._wanted, self._in_bytes(task)
        return _fill(self._source, task, task.pad_to, self._buffers, *leaves)

    def together(self, tasks: Sequence[Task]) -> list[FetchResult] | None:
        """Fetch the tasks as one and split the result: a sample depends only on its position."""
        if any(task.patches or task.pad_to > len(task.keys) for task in tasks):
            return None
        keys = _joined(task.keys for task in tasks)
        positions = _joined(task.positions for task in tasks) if self._has_steps else keys
        whole = tasks[0]._replace(keys=keys, positions=positions)
        filled = _fill(self._source, whole, 0, self._buffers, self._wanted, self._in_bytes(whole))
        if filled is None or filled[1].failures:
            return None
        ends = itertools.accumulate((len(task.keys) for task in tasks), initial=0)
        shares = zip(itertools.starmap(slice, itertools.pairwise(ends)), tasks, strict=True)
        return [self._result(filled[2], rows, task) for rows, task in shares]

    def bytes_of(self, task: Task) -> int:
        return self._row_bytes * len(task.keys)

    def _replace(
        self, number: int, values: Array, slots: Integers, out: Array, rows: Integers, draws: Draws
    ) -> None:
        """Write `values[slots]` to the `rows` of the array for the leaf `number`."""
        _copy_rows(values, slots, out, rows)

    def _in_bytes(self, task: Task) -> Collection[int]:
        """Return the numbers of the leaves whose conversion to floats is left to a device."""
        return ()

    def _values(self, outs: list[Any], rows: slice, task: Task) -> list[Any]:
        specs = self._source.specs
        return [specs[number].batch(outs[number][rows]) for number in self._wanted]

    def _result(self, outs: list[Any], rows: slice, task: Task) -> FetchResult:
        values = self._values(outs, rows, task)
        batch = values if self._flat else collated(self._layout, iter(values))
        return FetchResult(batch, len(task.keys))

    def _fall_back(self, task: Task) -> FetchResult:
        """Fetch sample by sample, for bad samples and for keys that only the dataset can answer."""
        return self._by_sample(task._replace(seeded=task.seeded and on_main_thread()))


def _apply(
    source: Source,
    leaves: dict[Any, range],
    patch: Patch,
    filled: _Filled,
    replace: Callable[[int, Array, Integers, Array, Integers, Draws], None] | None = None,
) -> None:
    """Write a patch into the arrays of a batch. Raises `Unrecognised` if it does not fit them."""
    (rows, draws, outs), edited, slots = filled, patch.rows, patch.slots
    if edited[-1] >= len(rows):  # spares
        edited, slots = edited[edited < len(rows)], slots[edited < len(rows)]
    fields = leaves.get(patch.field, ())
    if len(fields) != len(patch.leaves):
        raise Unrecognised("the samples had other fields when they were edited")
    for field, values in zip(fields, patch.leaves, strict=True):
        if (out := outs[field]) is None:
            continue
        if patch.before_transform and len(edited):
            chosen = np.empty(len(rows), np.int64)
            chosen[edited] = slots
            inputs = Input(field, values, chosen)
            source.fill(rows[edited], edited, outs, draws._replace(inputs=inputs))
        elif not patch.before_transform:
            assert replace is not None
            replace(field, values, slots, out, edited, draws)


def _joined(parts: Iterable[Any]) -> Integers:
    """Concatenate indices without releasing the GIL, as `np.concatenate` would for each part."""
    joined = bytearray().join(as_indices(part).data for part in parts)  # type: ignore[union-attr]
    return np.frombuffer(joined, np.int64)


def _copy_rows(values: Array, slots: Integers, out: Array, rows: Integers) -> None:
    if (values.shape[1:], values.dtype) != (out.shape[1:], out.dtype):
        raise Unrecognised("a replacement has another shape or type than the batch")
    if out.nbytes < _LARGE_ROW * len(out):
        out[rows] = values[slots]
    else:  # which would copy twice
        for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
            out[row] = values[slot]


def _leaves_by_field(layout: Any) -> dict[Any, range]:
    """Return the numbers of each field's leaves among a sample's, and under None all of them."""
    if layout is None:
        return {None: range(1)}
    places, start = {}, 0
    for field, part in layout.items() if isinstance(layout, dict) else enumerate(layout):
        count = len(_leaves_by_field(part)[None])
        places[field], start = range(start, start + count), start + count
    return {**places, None: range(start)}


def collated(layout: Any, values: Iterator[Any]) -> Any:
    if layout is None:
        return next(values)
    if isinstance(layout, dict):
        return {name: collated(part, values) for name, part in layout.items()}
    batches = [collated(part, values) for part in layout]
    # torch zips tuples, and leaves strings in whatever it finds them in.
    return [
        tuple(b) if part is None and type(b) is list else b
        for part, b in zip(layout, batches, strict=True)
    ]


class FusedReader:
    """A reader that does the fused part for a whole task, and the user's steps for each sample.

    Where it backs up a `FusedFetcher`, it `fuses_inputs`: a value that was replaced before the
    transform is then augmented as that would have done, whatever else its batch holds.
    """

    def __init__(
        self, source: Source, buffers: BufferPool, options: FetchOptions, *, fuses_inputs: bool
    ) -> None:
        self._source, self._buffers, self._dataset = source, buffers, options.dataset
        self._tolerated = options.tolerated_errors()
        self._leaves = _leaves_by_field(source.layout) if fuses_inputs else None

    def __call__(self, task: Task) -> Reading:
        read_alone = functools.partial(self._read_alone, task)
        read_replaced = self._leaves and functools.partial(self._read_replaced, task, self._leaves)
        try:
            filled = None if task.is_isolated else self.fill(task)
        except self._tolerated:
            filled = None
        if filled is None:  # one key at fault must not change how the others are read
            pairs = list(zip(listed(task.keys), map(int, task.positions), strict=True))
            return Reading(pairs, lambda pair: read_alone(*pair), read_alone, read_replaced or None)
        return Reading(self._items(*filled), self._read, read_alone, read_replaced or None)

    def fill(self, task: Task) -> _Filled | None:
        """Do the fused part alone, which runs none of the user's code."""
        return _fill(self._source, task, 0, self._buffers)

    def _items(self, rows: Integers, draws: Draws, outs: list[Any]) -> list[Any]:
        columns = [spec.values(out) for spec, out in zip(self._source.specs, outs, strict=True)]
        values = map(iter, zip(*columns, strict=True))
        items: list[Any] = list(zip(rows.tolist(), values, strict=True))
        for slot, error in draws.failures.items():
            items[slot] = error
        return items

    def _read(self, item: Any) -> Any:
        if isinstance(item, Exception):
            raise item
        return self._source.sample(*item)

    def _read_alone(self, task: Task, key: Any, position: int) -> Any:
        filled = _fill(self._source, _of_one(task, key, position), 0, self._buffers)
        if filled is None:
            _leave_worker_thread()
            return self._dataset[key]
        return self._read(self._items(*filled)[0])

    def _read_replaced(self, task: Task, leaves: dict[Any, range], row: int, position: int) -> Any:
        key, specs = task.key_at(row), self._source.specs
        picked = [patch.picked(np.array([row])) for patch in task.patches if patch.before_transform]
        patches = [patch for patch in picked if len(patch.rows)]
        replaced = {number for patch in patches for number in leaves.get(patch.field, ())}
        unedited = [number for number in range(len(specs)) if number not in replaced]
        if filled := _fill(self._source, _of_one(task, key, position), 0, self._buffers, unedited):
            for number in replaced:
                filled[2][number] = np.empty((1, *specs[number].shape), specs[number].array_type)
            try:
                for patch in patches:
                    _apply(self._source, leaves, patch, filled)
            except (Unrecognised, IndexError):
                pass
            else:
                return self._read(self._items(*filled)[0])
        _leave_worker_thread()
        return transformed(self._dataset, key, [(patch, 0) for patch in patches])


def _of_one(task: Task, key: Any, position: int) -> Task:
    return task._replace(keys=[key], positions=range(position, position + 1))


def _leave_worker_thread() -> None:
    """Hand the task to the caller's thread, since the dataset's code uses global generators."""
    if isinstance(threading.current_thread(), WorkerThread):
        raise NeedsCaller
