"""The worker pool for `num_workers=0`, which has no thread or process of its own."""

from __future__ import annotations

from collections.abc import Sequence

from .._types import Fetcher, OutOfSpareNegatives, OutOfSpares
from .base import Job, TaskT, WorkerLost, WorkerPool


class InlinePool(WorkerPool):
    """A pool that fetches each batch on the caller's thread, when the batch is asked for."""

    closed = False

    def __init__(self, fetcher: Fetcher) -> None:
        super().__init__(count=1, prefetch_factor=0)
        self._fetcher = fetcher
        self._is_fetching = False

    def submit(self, task: TaskT, worker: int) -> Job[TaskT]:
        return Job(task, worker)

    def wait(self, jobs: Sequence[Job[TaskT]]) -> Job[TaskT]:
        job = jobs[0]
        if job.done:
            return job
        if self._is_fetching:  # an interrupt ends a dataset's generator, and loses what was read
            raise WorkerLost(0)
        self._is_fetching = True
        try:
            job.outcome = self._fetcher(job.task)
        except (OutOfSpares, OutOfSpareNegatives) as request:
            job.outcome = request.with_traceback(None)  # a cycle, which would keep the iterator
        except Exception as error:
            job.outcome = error
        job.done, self._is_fetching = True, False
        return job

    def replace(self, worker: int, *, new_seed: bool) -> None:
        self._is_fetching = False

    def close(self) -> None:
        self.closed = True
