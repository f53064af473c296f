from __future__ import annotations

from collections.abc import Sequence

from .._types import Maker
from .base import Job, TaskT, Workers


class Inline(Workers):
    """Makes each batch on the caller's thread, at the moment that it is asked for."""

    def __init__(self, maker: Maker) -> None:
        super().__init__(count=1, prefetch_factor=0)
        self._maker = maker

    def submit(self, task: TaskT, worker: int) -> Job[TaskT]:
        return Job(task, worker)

    def wait(self, jobs: Sequence[Job[TaskT]]) -> Job[TaskT]:
        job = jobs[0]
        if job.done:
            return job
        try:
            job.finish(self._maker(job.task))
        except Exception as error:
            job.finish(error)
        return job
