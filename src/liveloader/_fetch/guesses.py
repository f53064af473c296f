"""Transforming images for a batch that may be asked for later, and using them if they still fit.

A guess is not a batch. It is the output of the fused image pipelines alone, which is nearly all of
a batch's cost, together with all that this output is a function of. When the batch is asked for, it
is made as always, from the dataset as it is then. Only a pipeline that is about to repeat exactly
the guess's work takes the guess's array instead. So a guess runs none of the user's code, and
needs to be told of no change.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._transforms.dense.stored import Stored, within
from .._transforms.pipeline import Pipeline
from .._transforms.ragged.columns import ImageColumn
from .._types import (
    Array,
    BundlingFetcher,
    Fetcher,
    FetchResult,
    Integers,
    RowMonitor,
    Task,
    unmonitored,
)
from .guessed_inputs import count_hits, detached, same_versions, uncounted_hits, versions_of
from .sources.base import Draws, Source
from .sources.encoded_images import decoding_settings

_CHUNK = 32
"""The number of images after which a guess looks whether it was cancelled."""


class _Work(NamedTuple):
    """The arguments of one call of `Pipeline.write`, with a position for each row."""

    pipeline: Pipeline
    images: Stored | ImageColumn
    rows: Integers
    slots: Integers
    positions: Integers
    seed: int


class _Done(NamedTuple):
    """All that decided the output of some work. It refers to no dataset and no cache."""

    pipeline: Pipeline
    versions: Any
    slots: Integers
    positions: Integers
    seed: int

    def has_steps_of(self, work: _Work) -> bool:
        # Pipelines are memoised by their transforms' parameters, so equal ones are identical.
        is_alike = self.pipeline is work.pipeline and self.seed == work.seed
        same_slots = is_alike and np.array_equal(self.slots, work.slots)
        return same_slots and np.array_equal(self.positions, work.positions)


class _Images(NamedTuple):
    """One value of a guessed batch."""

    array: Array
    done: list[_Done]
    cache_hits: list[int]


def _fill_without_pipelines(
    source: Source, rows: Integers, outs: Sequence[Array | None], draws: Draws, *, is_guess: bool
) -> dict[int, list[_Work]]:
    """Fill `outs`, and return the work that is left for image pipelines, by the value's number."""
    real = [None if out is None else out[: len(rows)] for out in outs]
    numbers = {id(out): number for number, out in enumerate(real)}
    left: dict[int, list[_Work]] = {}

    def postpone(
        pipeline: Pipeline,
        images: Stored | ImageColumn,
        own: Integers,
        slots: Integers | None,
        positions: Integers,
        seed: int,
        out: Array,
    ) -> dict[int, Exception]:
        if id(out) not in numbers:  # an array of some source's own, which that reads at once
            return {} if is_guess else pipeline.write(images, own, slots, positions, seed, out)
        own = within(own, len(images))
        if isinstance(images, Stored):  # the user may write to it, and nothing would show that
            images, own = Stored(images.array[own]), np.arange(len(own))
        slots = np.arange(len(own)) if slots is None else slots
        work = _Work(pipeline, images, own, slots, positions, seed)
        left.setdefault(numbers[id(out)], []).append(work)
        return {}

    source.fill(rows, None, real, draws._replace(write_images=postpone))
    return left


def _pipelines_of(left: dict[int, list[_Work]]) -> set[Pipeline]:
    return {work.pipeline for works in left.values() for work in works}


class Guess:
    """The images that one thread makes ahead of time, and that another may take, once."""

    def __init__(self) -> None:
        self._made: dict[int, _Images] = {}
        self._settings, self._pid = decoding_settings(), os.getpid()
        self._has_read, self._has_ended = threading.Event(), threading.Event()
        self.is_cancelled = False
        self._pipelines: set[Pipeline] = set()
        """Those that the guess runs, once it has read what it needs of the dataset."""

    def cancel(self) -> None:
        self.is_cancelled, self._made = True, {}

    def wait_until_read(self, timeout: float) -> None:
        """Wait until the guess has no more need of the dataset's arrays and mapped files."""
        if self._pid == os.getpid():
            self._has_read.wait(timeout)

    def make(self, fill: Callable[[Task], object], task: Task, monitor: RowMonitor) -> None:
        """Make the task's images. An error is left for the batch itself to meet."""
        try:
            with contextlib.suppress(Exception):
                fill(task._replace(filler=functools.partial(self._make, monitor)))
        finally:
            self._has_ended.set()
            self._has_read.set()

    def _make(
        self, monitor: RowMonitor, source: Source, rows: Integers, outs: list[Any], draws: Draws
    ) -> None:
        made, left = self._made, _fill_without_pipelines(source, rows, outs, draws, is_guess=True)
        for works in left.values():
            works[:] = [work._replace(images=detached(work.images, work.rows)) for work in works]
        self._pipelines = _pipelines_of(left)
        self._has_read.set()
        for number, works in left.items():
            if sum(len(work.rows) for work in works) < len(rows):
                continue  # some rows of a concatenation take no pipeline
            # A file's version is noted before it is read, so a write in between spoils the guess.
            done = [_Done(w.pipeline, versions_of(w.images, w.rows), *w[3:]) for w in works]
            if all(self._write(work, outs[number], monitor) for work in works):
                hits = [uncounted_hits(work.images) for work in works]
                made[number] = _Images(outs[number], done, hits)

    def _write(self, work: _Work, out: Array, monitor: RowMonitor) -> bool:
        pipeline, images, rows, slots, positions, seed = work
        starts = range(0, len(rows), _CHUNK)
        for start in monitor(starts, starts):
            part = slice(start, start + _CHUNK)
            if self.is_cancelled or decoding_settings() != self._settings:
                return False
            if pipeline.write(images, rows[part], slots[part], positions, seed, out):
                return False
        return True

    def use(self, source: Source, rows: Integers, outs: list[Any], draws: Draws) -> None:
        """Fill `outs` as the source would, but with the guess's arrays where they are right."""
        left = _fill_without_pipelines(source, rows, outs, draws, is_guess=False)
        if self._pid != os.getpid() or self._pipelines.isdisjoint(_pipelines_of(left)):
            self.cancel()  # it has not begun, has failed, or is not worth waiting for
        elif not self.is_cancelled:
            self._has_ended.wait()
        made, self._made = self._made, {}
        for number, works in left.items():
            images, out = made.pop(number, None), outs[number]
            if images is not None and self._fits(images, works, out, len(rows)):
                outs[number] = images.array
                for work, hits in zip(works, images.cache_hits, strict=True):
                    count_hits(work.images, hits)
                continue
            for work in works:
                draws.failures.update(work.pipeline.write(*work[1:], out))

    def _fits(self, images: _Images, works: list[_Work], out: Array, count: int) -> bool:
        if (images.array.shape, images.array.dtype) != (out.shape, out.dtype):
            return False
        if len(images.done) != len(works) or sum(len(work.rows) for work in works) < count:
            return False
        with contextlib.suppress(Exception):  # a file is gone, and writing will say so
            return decoding_settings() == self._settings and all(
                done.has_steps_of(work)
                and same_versions(done.versions, versions_of(work.images, work.rows))
                for done, work in zip(images.done, works, strict=True)
            )
        return False


class Guesses:
    """The guesses that one process holds for a loader, each until its batch is asked for."""

    def __init__(self) -> None:
        self._by_place: dict[tuple[int, int, int], Guess] = {}

    def __bool__(self) -> bool:
        return bool(self._by_place)

    def add(self, task: Task) -> Guess:
        self.cancel(task)
        guess = self._by_place[place_of(task)] = Guess()
        return guess

    def find(self, task: Task) -> Guess | None:
        return self._by_place.get(place_of(task))

    def take(self, task: Task) -> Guess | None:
        return self._by_place.pop(place_of(task), None)

    def cancel(self, task: Task) -> None:
        if (guess := self.take(task)) is not None:
            guess.cancel()

    def clear(self) -> None:
        dropped, self._by_place = self._by_place, {}
        for guess in list(dropped.values()):
            guess.cancel()


def place_of(task: Task) -> tuple[int, int, int]:
    """Return what tells a task from the others of its loader. Its seed stands for the epoch."""
    return task.seed, task.start, task.stop


class GuessingFetcher:
    """A fetcher that makes a guess of each task that `is_guess`, and offers it to its batch."""

    def __init__(
        self,
        fetcher: Fetcher,
        fill: Callable[[Task], object],
        guesses: Guesses,
        monitor: RowMonitor,
    ) -> None:
        self._fetcher, self._fill, self._guesses = fetcher, fill, guesses
        self._monitor = monitor
        self._is_in_worker = monitor is not unmonitored
        """Whether this is a worker process, in which nothing else adds or drops guesses."""
        self._seed: int | None = None
        if isinstance(fetcher, BundlingFetcher):  # an epoch's first tasks never come in bundles
            self.together, self.bytes_of = fetcher.together, fetcher.bytes_of

    def __call__(self, task: Task) -> FetchResult:
        if task.is_guess:
            if self._is_in_worker:
                self._guesses.clear()
                self._guesses.add(task)
            if (guess := self._guesses.find(task)) is not None:
                guess.make(self._fill, task, self._monitor)
            return FetchResult(None, 0)
        if self._guesses and (guess := self._guesses.take(task)) is not None:
            task = task._replace(filler=guess.use)
        if self._is_in_worker and task.seed != self._seed:  # another epoch has begun
            self._seed = task.seed
            self._guesses.clear()
        return self._fetcher(task)
