"""The engine for iterable datasets."""

from __future__ import annotations

import itertools

import numpy as np

from .._randomness import mix
from .._types import Cursor, Lane, Made, StreamTask
from .._workers import Death, Job, WorkerLost, Workers
from .base import Delivery, Engine, Progress

_serials = itertools.count()


class StreamedEngine(Engine):
    """Takes batches from the workers in turn, each from its own copy of the dataset.

    A job is kept until the cursor has passed it. A lost worker resumes as a loaded state does.
    """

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
        self._size = self._settings.batch_size
        if progress.cursor.lanes is None:
            progress.cursor = Cursor(lanes=tuple(map(Lane, range(workers.count))))
        self._passes = {lane.worker: (next(_serials), lane) for lane in self._lanes}
        """For each worker: the serial number of its pass over the dataset, and where that began."""
        self._windows: list[dict[int, Job[StreamTask]]] = [{} for _ in range(workers.count)]
        """For each worker: its jobs, by the number of their batch."""
        self._reported: Death | None = None

    @property
    def _lanes(self) -> tuple[Lane, ...]:
        return self._progress.cursor.lanes or ()

    def first_task(self) -> StreamTask:
        return self._task(self._lanes[0], self._lanes[0].batches)

    def _task(self, lane: Lane, number: int) -> StreamTask:
        progress, (serial, start) = self._progress, self._passes[lane.worker]
        return StreamTask(
            serial,
            number,
            lane.batches,
            self._size,
            self._size if self._pad_last else 0,
            None if progress.seed is None else mix(progress.seed, progress.epoch, lane.worker),
            progress.pipe_seed,
            self._settings.told,
            start if lane.batches == start.batches else None,
        )

    def prefetch(self) -> None:
        for lane in self._lanes:
            self._fill(lane, self._workers.prefetch_factor)

    def has_more(self) -> bool:
        return self._head() is not None

    def next(self) -> Delivery | None:
        if (job := self._head()) is None:
            return None
        cursor, made, size = self._progress.cursor, job.outcome, 0
        lane = self._lane(job.worker)
        self._fill(lane, self._workers.prefetch_factor + 1)
        if isinstance(made, Made):
            size, snapshot = made.size, made.snapshot or lane.snapshot
            lane = Lane(
                job.worker, made.consumed, snapshot, made.replay or lane.replay, lane.batches
            )
        lanes = (*self._others(job.worker), lane._replace(batches=lane.batches + 1))
        after = Cursor(cursor.position + size, cursor.batches + 1, (), lanes)
        numbers = np.arange(cursor.position, after.position, dtype=np.int64)
        return job, after, numbers, job.task.pad_to, False, 0

    def _head(self) -> Job[StreamTask] | None:
        """The finished job to deliver next, once the workers that have run out are passed."""
        if self._size != (size := self._settings.batch_size):
            for lane in self._lanes:
                self._drop(lane.worker)
            self._size = size
            self.prefetch()
        while lanes := self._lanes:
            awaited = [self._fill(lane, 1) for lane in (lanes[:1] if self._in_order else lanes)]
            try:
                job = self._workers.wait(awaited)
            except WorkerLost as lost:
                worker, death = lost.worker, lost.death
            else:
                if job is None or not isinstance(job.outcome, Made) or job.outcome.size:
                    return job
                self._drop(job.worker)
                cursor = self._progress.cursor
                self._progress.cursor = cursor._replace(lanes=self._others(job.worker))
                continue
            if death is not None and death is not self._reported:
                self._reported = death
                raise death.error()
            self._restart(worker)
        return None

    def _restart(self, worker: int) -> None:
        self._drop(worker)
        for lane in self._lanes:
            if lane.worker == worker:
                self._passes[worker] = next(_serials), lane
        self._workers.replace(worker, new_seed=False)  # its seed may decide its order
        self.prefetch()

    def _lane(self, worker: int) -> Lane:
        return next(lane for lane in self._lanes if lane.worker == worker)

    def _others(self, worker: int) -> tuple[Lane, ...]:
        return tuple(lane for lane in self._lanes if lane.worker != worker)

    def _fill(self, lane: Lane, depth: int) -> Job[StreamTask]:
        """Have the worker's next `depth` batches asked for, and give the job of the first."""
        window = self._windows[lane.worker]
        window.pop(lane.batches - 1, None)
        for number in range(lane.batches + len(window), lane.batches + max(1, depth)):
            window[number] = self._workers.submit(self._task(lane, number), lane.worker)
        return window[lane.batches]

    def _drop(self, worker: int) -> None:
        window, self._windows[worker] = self._windows[worker], {}
        for job in window.values():
            self._workers.discard(job)
