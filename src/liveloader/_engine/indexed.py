"""The engine for map-style datasets."""

from __future__ import annotations

from collections import Counter

from .._plan import Plan
from .._types import Cursor, Task
from .._workers import Job, Workers
from .base import Delivery


class IndexedEngine:
    """Delivers a prefetched result only if its task is still the plan.

    The cursor is the truth and the window of jobs a guess, so any change is met in one way: drop
    the window, and cut the plan again from the cursor.
    """

    def __init__(self, plan: Plan, workers: Workers, *, in_order: bool) -> None:
        self.cursor = Cursor()
        self._plan, self._workers, self._in_order = plan, workers, in_order
        self._depth = workers.count * workers.prefetch_factor
        self._window: list[Job[Task]] = []
        self._frontier: int | None = 0
        """Where the next task begins. None once the plan has run out."""
        self._turn = 0
        self._planned_size = plan.settings.batch_size
        self._sampler_error: Exception | None = None

    def prefetch(self) -> None:
        self._fill(self._depth)

    def next(self) -> Delivery | None:
        if self._planned_size != self._plan.settings.batch_size:
            self._replan()
        if not self._window:
            self._fill(self._depth or 1)
            if not self._window:
                self._raise_sampler_error()
                return None
        job = self._workers.wait(self._window[:1] if self._in_order else self._window)
        if job is None:
            return None

        self._window.remove(job)
        task = job.task
        skipped = getattr(job.outcome, "bad_samples", None) and not job.outcome.size
        self.cursor = self.cursor.after(task, batches=0 if skipped else 1)
        self._plan.order.forget(self.cursor.position)
        self._fill(self._depth)
        made = job.result()
        return made, task.keys if made.keys is None else made.keys, task.pad_to

    def batches(self) -> int:
        return self._plan.batches(self.cursor)

    def _replan(self) -> None:
        self._planned_size = self._plan.settings.batch_size
        for job in self._window:
            self._workers.discard(job)
        self._window, self._frontier = [], self.cursor.position

    def _fill(self, depth: int) -> None:
        while len(self._window) < depth and self._frontier is not None:
            try:
                task = self._plan.cut(self._frontier, self.cursor)
            except Exception as error:  # raised at its turn, after the batches before it
                self._sampler_error, task = error, None
            self._frontier = None if task is None else task.stop
            if task is not None:
                self._window.append(self._workers.submit(task, self._next_worker()))

    def _next_worker(self) -> int:
        count = self._workers.count
        if not self._in_order:
            load = Counter(job.worker for job in self._window)
            while load[self._turn % count] >= max(1, self._workers.prefetch_factor):
                self._turn += 1
        self._turn += 1
        return (self._turn - 1) % count

    def _raise_sampler_error(self) -> None:
        if self._sampler_error is not None:
            self._frontier = self.cursor.position
            try:
                raise self._sampler_error
            finally:
                self._sampler_error = None
