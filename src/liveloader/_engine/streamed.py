"""The engine for iterable datasets."""

from __future__ import annotations

import itertools
from collections import deque

import numpy as np

from .._randomness import mix
from .._types import Cursor, Lane, Made, StreamTask
from .._workers import Job, Workers
from .base import Delivery, Engine, Progress

_serials = itertools.count()


class StreamedEngine(Engine):
    """Takes batches from the workers in turn, each from its own copy of the dataset."""

    def __init__(
        self,
        progress: Progress,
        workers: Workers,
        *,
        in_order: bool,
        pad_last: bool,
    ) -> None:
        super().__init__(progress, workers, in_order=in_order)
        self._settings, self._pad_last = progress.settings, pad_last
        self._serial, self._size = next(_serials), self._settings.batch_size
        if progress.cursor.lanes is None:
            progress.cursor = Cursor(lanes=tuple(map(Lane, range(workers.count))))
        self._starts = {lane.worker: lane for lane in self._lanes}
        self._windows: list[deque[Job[StreamTask]]] = [deque() for _ in range(workers.count)]
        self._delivered = [0] * workers.count

    @property
    def _lanes(self) -> tuple[Lane, ...]:
        return self._progress.cursor.lanes or ()

    def task(self, worker: int) -> StreamTask:
        """The next one to give to `worker`."""
        progress, delivered = self._progress, self._delivered[worker]
        return StreamTask(
            self._serial,
            delivered + len(self._windows[worker]),
            delivered,
            self._size,
            self._size if self._pad_last else 0,
            None if progress.seed is None else mix(progress.seed, progress.epoch, worker),
            progress.pipe_seed,
            self._settings.told,
            None if delivered else self._starts.get(worker),
        )

    def prefetch(self) -> None:
        for lane in self._lanes:
            self._fill(lane.worker, self._workers.prefetch_factor)

    def has_more(self) -> bool:
        return self._head() is not None

    def next(self) -> Delivery | None:
        if (job := self._head()) is None:
            return None
        worker, cursor = job.worker, self._progress.cursor
        self._windows[worker].popleft()
        self._delivered[worker] += 1
        lane = next(lane for lane in self._lanes if lane.worker == worker)
        size = 0
        if isinstance(job.outcome, Made):
            size = job.outcome.size
            lane = Lane(worker, job.outcome.consumed, job.outcome.snapshot or lane.snapshot)
        lanes = (*self._others(worker), lane)
        self._progress.cursor = Cursor(cursor.position + size, cursor.batches + 1, lanes=lanes)
        self._fill(worker, self._workers.prefetch_factor)
        numbers = np.arange(cursor.position, cursor.position + size, dtype=np.int64)
        return job.result(), numbers, job.task.pad_to, False, 0

    def _head(self) -> Job[StreamTask] | None:
        """The finished job to deliver next, once the workers that have run out are passed."""
        if self._size != self._settings.batch_size:
            self._size = self._settings.batch_size
            for lane in self._lanes:
                self._drop(lane.worker)
            self.prefetch()
        while lanes := self._lanes:
            self._fill(lanes[0].worker, 1)
            awaited = lanes[:1] if self._in_order else lanes
            job = self._workers.wait([self._windows[lane.worker][0] for lane in awaited])
            if job is None or not isinstance(job.outcome, Made) or job.outcome.size:
                return job
            self._drop(job.worker)
            self._progress.cursor = self._progress.cursor._replace(lanes=self._others(job.worker))
        return None

    def _others(self, worker: int) -> tuple[Lane, ...]:
        return tuple(lane for lane in self._lanes if lane.worker != worker)

    def _fill(self, worker: int, depth: int) -> None:
        while len(self._windows[worker]) < depth:
            self._windows[worker].append(self._workers.submit(self.task(worker), worker))

    def _drop(self, worker: int) -> None:
        while self._windows[worker]:
            self._workers.discard(self._windows[worker].pop())
