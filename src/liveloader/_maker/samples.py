"""Making batches sample by sample, as torch does."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from .._adapters import reads_in_batches
from .._messages import add_note, name_key, name_keys
from .._types import BadSample, Made, OnError, Task, Watch, listed


class Reading(NamedTuple):
    """`read(items[i])` is the sample for the task's key `i`."""

    items: Sequence[Any]
    read: Callable[[Any], Any]


Reader: TypeAlias = Callable[[Task], Reading]


def plain_reader(dataset: Any) -> Reader:
    read = functools.partial(operator.getitem, dataset)
    return lambda task: Reading(listed(task.keys), read)


def unshared(sample: Any) -> Any:
    """A sample that a `collate_fn` may take apart without harm to the original."""
    return copy.copy(sample) if isinstance(sample, dict | list) else sample


def padded(samples: list[Any], size: int) -> list[Any]:
    return [*samples, *(unshared(samples[-1]) for _ in range(size - len(samples)))]


class SampleMaker:
    """Reads a task's samples, deals with the bad ones and hands the rest to `collate_fn`."""

    def __init__(
        self,
        dataset: Any,
        reader: Reader,
        collate: Callable[[Any], Any],
        *,
        batched: bool,
        on_error: OnError,
        watch: Watch,
        stand_ins: AbstractContextManager[None],
    ) -> None:
        self._dataset, self._reader, self._collate = dataset, reader, collate
        self._batched, self._on_error = batched, on_error
        self._watch, self._stand_ins = watch, stand_ins

    def __call__(self, task: Task) -> Made:
        with self._stand_ins:
            samples, keys, bad = self._read(task)
        size = len(task.keys if keys is None else keys)
        if bad and not size:
            return Made(None, 0, [], bad)
        try:
            batch = self._collate(samples if self._batched else samples[0])
        except Exception as error:
            add_note(error, f"Raised while collating the samples {name_keys(keys or task.keys)}.")
            raise
        return Made(batch, size, keys, bad)

    def _read(self, task: Task) -> tuple[Any, list[Any] | None, list[BadSample]]:
        """What to collate; its keys, unless they are the task's; and the bad samples."""
        spare = functools.partial(operator.getitem, self._dataset)
        samples, keys, bad = self._read_each(task, self._reader(task), spare)
        return padded(samples, task.pad_to) if samples and task.pad_to else samples, keys, bad

    def _read_each(
        self, task: Task, reading: Reading, read_spare: Callable[[Any], Any]
    ) -> tuple[list[Any], list[Any] | None, list[BadSample]]:
        samples: list[Any] = []
        errors: dict[int, Exception] = {}
        read = reading.read
        for item in self._watch(reading.items):
            try:
                samples.append(read(item))
            except Exception as error:
                if self._on_error == "raise":
                    key = name_key(listed(task.keys)[len(samples)])
                    add_note(error, f"Raised while reading the sample at index {key}. {_WAY_OUT}")
                    raise
                errors[len(samples)] = error.with_traceback(None)
                samples.append(None)
        if not errors:
            return samples, None, []

        keys = list(listed(task.keys))
        bad = [BadSample(keys[row], f"{type(e).__name__}: {e}") for row, e in errors.items()]
        good = [key for row, key in enumerate(keys) if row not in errors]
        for row in reversed(errors):
            if self._on_error == "skip":
                del keys[row], samples[row]
            else:
                keys[row], samples[row] = _substitute(task, row, good, read_spare, errors[row])
        return samples, keys, bad


class TogetherMaker(SampleMaker):
    """For a dataset with `__getitems__`, whose result only `collate_fn` understands."""

    def _read(self, task: Task) -> tuple[Any, list[Any] | None, list[BadSample]]:
        read = self._dataset.__getitems__
        keys = list(listed(task.keys))
        try:
            return read(padded(keys, task.pad_to)), None, []
        except Exception as error:
            if self._on_error == "raise":
                add_note(error, f"Raised while reading the samples {name_keys(keys)}. {_WAY_OUT}")
                raise

        def read_alone(key: Any) -> Any:
            return read([key])

        _, kept, bad = self._read_each(task, Reading(keys, read_alone), read_alone)
        keys = keys if kept is None else kept
        return read(padded(keys, task.pad_to)) if keys else None, kept, bad


def maker_class(dataset: Any, *, batched: bool) -> type[SampleMaker]:
    return TogetherMaker if batched and reads_in_batches(dataset) else SampleMaker


_WAY_OUT = 'To go on without such samples, pass on_error="skip" or "substitute".'


def _substitute(
    task: Task, row: int, good: list[Any], read: Callable[[Any], Any], error: Exception
) -> tuple[Any, Any]:
    """A key and its sample, to stand in for a bad row. It is one that the sampler gave."""
    spares = listed(task.spares)
    first = int(task.positions[row]) * 2654435761 % 2**32 * len(spares) >> 32
    for key in [*spares[first:], *spares[:first], *good]:
        try:
            return key, read(key)
        except Exception:
            continue
    key = name_key(listed(task.keys)[row])
    add_note(error, f"Raised at index {key}, and no sample tried in its place could be read.")
    raise error
