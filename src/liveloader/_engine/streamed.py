"""The engine for iterable datasets."""

from __future__ import annotations

from collections import deque

import numpy as np

from .._types import Cursor, Settings, StreamTask
from .._workers import Job, Workers
from .base import Delivery


class StreamedEngine:
    """Takes batches from the workers in turn, each from its own copy of the dataset."""

    def __init__(
        self,
        settings: Settings,
        workers: Workers,
        *,
        epoch: int,
        pipe_seed: int | None,
        in_order: bool,
        pad_last: bool,
    ) -> None:
        self.cursor = Cursor()
        self._settings, self._workers = settings, workers
        self._epoch, self._pipe_seed = epoch, pipe_seed
        self._in_order, self._pad_last = in_order, pad_last
        self._unfinished = deque(range(workers.count))
        """The workers that may have more, starting with the one whose turn it is."""
        self._windows: list[deque[Job[StreamTask]]] = [deque() for _ in range(workers.count)]
        self._delivered = [0] * workers.count
        self._planned_size = settings.batch_size

    def prefetch(self) -> None:
        for worker in self._unfinished:
            self._fill(worker, self._workers.prefetch_factor)

    def next(self) -> Delivery | None:
        if self._planned_size != self._settings.batch_size:
            self._planned_size = self._settings.batch_size
            for worker in self._unfinished:
                self._drop(worker)
            self.prefetch()
        while self._unfinished:
            self._fill(self._unfinished[0], 1)
            awaited = [self._unfinished[0]] if self._in_order else self._unfinished
            job = self._workers.wait([self._windows[worker][0] for worker in awaited])
            if job is None:
                break
            worker = job.worker
            self._windows[worker].popleft()
            self._delivered[worker] += 1
            self._unfinished.remove(worker)
            if not isinstance(job.outcome, BaseException) and not job.outcome.size:
                self._drop(worker)
                continue
            self._unfinished.append(worker)
            self._fill(worker, self._workers.prefetch_factor)

            made, start = job.result(), self.cursor.position
            self.cursor = Cursor(start + made.size, self.cursor.batches + 1)
            return made, np.arange(start, start + made.size, dtype=np.int64), job.task.pad_to
        return None

    def batches(self) -> None:
        return None

    def _fill(self, worker: int, depth: int) -> None:
        window, delivered, size = self._windows[worker], self._delivered[worker], self._planned_size
        while len(window) < depth:
            number, pad_to = delivered + len(window), size if self._pad_last else 0
            task = StreamTask(self._epoch, number, delivered, size, pad_to, self._pipe_seed)
            window.append(self._workers.submit(task, worker))

    def _drop(self, worker: int) -> None:
        while self._windows[worker]:
            self._workers.discard(self._windows[worker].pop())
