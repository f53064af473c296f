"""The engine for map-style datasets."""

from __future__ import annotations

from collections import Counter
from typing import cast

from .._edits import Edits
from .._types import Task
from .._workers import Job, Workers
from .base import Delivery, Engine, Progress

_STEPS_TO_DOUBLE = 8


class IndexedEngine(Engine):
    """Delivers a prefetched result only if its task is still the plan and its samples unedited.

    The cursor is the truth and the window of jobs a guess. A change never touches an engine, which
    looks for changes at each `next`: so any thread may make one, at any time.
    """

    def __init__(self, progress: Progress, workers: Workers, *, in_order: bool) -> None:
        super().__init__(progress, workers, in_order=in_order)
        assert progress.plan is not None
        self._plan, self._settings = progress.plan, progress.plan.settings
        self.successors: Workers = workers
        """Assigning other workers has them take over from the next batch on."""
        self._window: list[Job[Task]] = []
        self._turn = 0
        self._sampler_error: Exception | None = None
        self._replan()

    def prefetch(self) -> None:
        workers, bundle = self._workers, 1
        if workers.bundle_size > 1 and self._plan.order.is_pure:
            # Bundles grow only while nothing changes, since a change would waste the work on them.
            undisturbed = self._progress.cursor.batches - self._last_change
            bundle = min(workers.bundle_size, 1 << min(undisturbed // _STEPS_TO_DOUBLE, 8))
        self._fill(workers.count * workers.prefetch_factor * bundle, bundle)

    def has_more(self) -> bool:
        self._fill(1)
        return bool(self._window or self._sampler_error)

    def next(self) -> Delivery | None:
        if self._planned_for != self._circumstances():
            self._replan()
            self.prefetch()
        elif self._revision != self._edits.revision:
            self._follow_edits()
        if not self._window and not self.has_more():
            return None
        if not self._window:
            self._raise_sampler_error()
        job = self._workers.wait(self._window[:1] if self._in_order else self._window)
        if job is None:
            return None

        self._window.remove(job)
        task, progress = job.task, self._progress
        skipped = getattr(job.outcome, "bad_samples", None) and not job.outcome.size
        progress.cursor = progress.cursor.after(task, batches=0 if skipped else 1)
        self._plan.order.forget(progress.cursor.position)
        self.prefetch()
        made = job.result()
        keys = task.keys if made.keys is None else made.keys
        return made, keys, task.pad_to, task.is_filler, task.step_size

    def _circumstances(self) -> tuple[object, ...]:
        settings = self._settings
        return (
            settings.batch_size,
            settings.told,
            settings.edits,
            self.successors,
            self._plan.basis(),
        )

    def _replan(self) -> None:
        edits = cast(Edits, self._settings.edits)
        revision, circumstances = edits.revision, self._circumstances()
        self._plan.follow(self._progress.cursor)
        self._planned_for, self._edits, self._revision = circumstances, edits, revision
        for job in self._window:
            self._workers.discard(job)
        if self._workers is not (successors := self.successors):
            self._workers.close()
            self._workers = successors
        self._window, self._last_change = [], self._progress.cursor.batches
        self._frontier: int | None = self._progress.cursor.position
        """Where the next task begins. None once the plan has run out."""

    def _follow_edits(self) -> None:
        """Redo only the jobs that read an edited sample, so that the pipeline stays full."""
        self._last_change = self._progress.cursor.batches
        self._revision, changes = self._edits.changes_since(self._revision)
        touched = (
            []
            if changes is None
            else [self._reads(job).intersection(changes) for job in self._window]
        )
        # A step's other shares are part of its cut too.
        concerned = [changes or ()] if self._plan.rank.world_size > 1 else touched
        if changes is None or any(changes[index] for indices in concerned for index in indices):
            self._replan()  # an exclusion moves every later cut
            self.prefetch()
            return
        for place, job in enumerate(self._window):
            if touched[place]:
                self._workers.discard(job)
                self._window[place] = self._workers.submit(self._plan.patched(job.task), job.worker)

    def _reads(self, job: Job[Task]) -> set[int]:
        if job.reads is None:
            job.reads = set(self._plan.indices_read(job.task).tolist())
        return job.reads

    def _fill(self, depth: int, bundle: int = 1) -> None:
        while len(self._window) + bundle <= depth and self._frontier is not None:
            if tasks := [task for _ in range(bundle) if (task := self._cut()) is not None]:
                self._window += self._workers.submit_bundle(tasks, self._next_worker())

    def _cut(self) -> Task | None:
        if self._frontier is None:
            return None
        try:
            task = self._plan.cut(self._frontier, self._progress.cursor)
        except Exception as error:  # raised at its turn, after the batches before it
            self._sampler_error, task = error, None
        self._frontier = None if task is None else task.stop
        return task

    def _next_worker(self) -> int:
        count = self._workers.count
        if not self._in_order:
            load = Counter(job.worker for job in self._window)
            while load[self._turn % count] >= max(1, self._workers.prefetch_factor):
                self._turn += 1
        self._turn += 1
        return (self._turn - 1) % count

    def _raise_sampler_error(self) -> None:
        assert self._sampler_error is not None
        self._frontier = self._progress.cursor.position
        try:
            raise self._sampler_error
        finally:
            self._sampler_error = None
