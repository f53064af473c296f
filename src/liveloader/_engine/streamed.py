"""The engine for iterable datasets."""

from __future__ import annotations

import itertools

import numpy as np

from .._plan.settings import TaskOptions
from .._types import Cursor, FetchResult, StreamTask, WorkerStreamState
from .._util.rng import mix
from .._workers.base import Death, Job, WorkerLost, WorkerPool
from .base import Delivery, Engine, Progress

_serials = itertools.count()
_NO_SHAPE = 0, 0
"""A shape that no batch has, so that all jobs are made again."""


class StreamedEngine(Engine):
    """An engine that takes batches in turn from the workers' own copies of the dataset.

    A job is kept until the cursor has passed it. A lost worker resumes as a loaded state does.
    """

    def __init__(self, progress: Progress, workers: WorkerPool, options: TaskOptions) -> None:
        super().__init__(progress, workers, options)
        self._settings = progress.settings
        self._shape = self._current_shape()
        if progress.cursor.streams is None:
            progress.cursor = Cursor(streams=tuple(map(WorkerStreamState, range(workers.count))))
        self._passes = {stream.worker: (next(_serials), stream) for stream in self._streams}
        """The serial number and starting point of each worker's pass over the dataset."""
        self._windows: list[dict[int, Job[StreamTask]]] = [{} for _ in range(workers.count)]
        """Each worker's jobs, by the number of their batch."""
        self._reported: Death | None = None

    @property
    def _streams(self) -> tuple[WorkerStreamState, ...]:
        return self.progress.cursor.streams or ()

    def _current_shape(self) -> tuple[int, int]:
        """Return the samples that a batch takes, and the size that it is padded to."""
        size = self._settings.batch_size
        return size, size if self.options.pad_last else 0

    def first_task(self) -> StreamTask:
        return self._task(self._streams[0], self._streams[0].batches)

    def _task(self, stream: WorkerStreamState, number: int) -> StreamTask:
        progress, (serial, start) = self.progress, self._passes[stream.worker]
        return StreamTask(
            serial,
            number,
            stream.batches - 1,  # the latest batch may be put back
            *self._shape,
            None if progress.seed is None else mix(progress.seed, progress.epoch, stream.worker),
            progress.pipe_seed,
            self._settings.epoch_stamp,
            start if stream.batches == start.batches else None,
        )

    def move_to(self, progress: Progress) -> None:
        self._shape = _NO_SHAPE
        for stream in progress.cursor.streams or ():
            if stream.batches < self._passes[stream.worker][1].batches:
                # The worker that held the batch's samples was lost.
                self._passes[stream.worker] = next(_serials), stream
        self.progress = progress

    def prefetch(self) -> None:
        for stream in self._streams:
            self._fill(stream, self.workers.prefetch_factor)

    def has_more(self) -> bool:
        return self._head() is not None

    def next(self) -> Delivery | None:
        if (job := self._head()) is None:
            return None
        cursor, result, size = self.progress.cursor, job.outcome, 0
        streams = cursor.streams or ()
        place = (
            0 if streams[0].worker == job.worker else [s.worker for s in streams].index(job.worker)
        )
        stream = streams[place]
        if self.workers.prefetch_factor:
            self._fill(stream, self.workers.prefetch_factor + 1)
        if isinstance(result, FetchResult):
            size, snapshot = result.size, result.snapshot or stream.snapshot
            replay = result.replay or stream.replay
            stream = WorkerStreamState(
                job.worker, result.consumed, snapshot, replay, stream.batches + 1
            )
        else:
            stream = stream._replace(batches=stream.batches + 1)
        streams = (*streams[:place], *streams[place + 1 :], stream)
        after = Cursor(cursor.position + size, cursor.batches + 1, (), streams)
        numbers = np.arange(cursor.position, after.position, dtype=np.int64)
        return job, after, numbers, job.task.pad_to, False, 0

    def _head(self) -> Job[StreamTask] | None:
        """Return the finished job to deliver next, passing over workers that have run out."""
        if self._shape != (shape := self._current_shape()):
            for stream in self._streams:
                self._drop(stream.worker)
            self._shape = shape
            self.prefetch()
        while streams := self._streams:
            awaited = [self._fill(streams[0], 1)]
            if not self.options.in_order:
                awaited += [self._fill(stream, 1) for stream in streams[1:]]
            try:
                job = self.workers.wait(awaited)
            except WorkerLost as lost:
                worker, death = lost.worker, lost.death
            else:
                if job is None or not isinstance(job.outcome, FetchResult) or job.outcome.size:
                    return job
                self._drop(job.worker)
                cursor = self.progress.cursor
                self.progress.cursor = cursor._replace(streams=self._others(job.worker))
                continue
            if death is not None and death is not self._reported:
                self._reported = death
                raise death.error()
            self._restart(worker)
        return None

    def _restart(self, worker: int) -> None:
        self._drop(worker)
        for stream in self._streams:
            if stream.worker == worker:
                self._passes[worker] = next(_serials), stream
        self.workers.replace(worker, new_seed=False)  # its seed may decide its order
        self.prefetch()

    def _others(self, worker: int) -> tuple[WorkerStreamState, ...]:
        return tuple(stream for stream in self._streams if stream.worker != worker)

    def _fill(self, stream: WorkerStreamState, depth: int) -> Job[StreamTask]:
        """Submit the worker's next `depth` batches, and return the job of the first."""
        window = self._windows[stream.worker]
        window.pop(stream.batches - 1, None)
        for number in range(stream.batches + len(window), stream.batches + max(1, depth)):
            window[number] = self.workers.submit(self._task(stream, number), stream.worker)
        return window[stream.batches]

    def _drop(self, worker: int) -> None:
        window, self._windows[worker] = self._windows[worker], {}
        for job in window.values():
            self.workers.discard(job)
