"""The engine for map-style datasets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from .._plan.settings import TaskOptions
from .._types import Cursor, FetchResult, OutOfSpareNegatives, OutOfSpares, Task, is_guess
from .._workers.base import Job, WorkerLost, WorkerPool
from .base import Delivery, Engine, Progress
from .crashes import Crashes

_STEPS_TO_DOUBLE = 8


class IndexedEngine(Engine):
    """An engine that delivers a prefetched batch only if its plan and its samples are unchanged.

    The cursor is the truth and the window of jobs a guess. A change never touches an engine, which
    looks for changes at each `next`: so any thread may make one, at any time.
    """

    def __init__(self, progress: Progress, workers: WorkerPool, options: TaskOptions) -> None:
        super().__init__(progress, workers, options)
        assert progress.plan is not None
        self._plan, self._settings = progress.plan, progress.plan.settings
        self._window: list[Job[Task]] = []
        self._turn = 0
        self._sampler_error: Exception | None = None
        self._crashes = Crashes()
        self._replan()
        self._window_at: Cursor | None = progress.cursor
        """The cursor that the window follows, or None while the window is being changed."""

    def reconfigure(self, workers: WorkerPool, options: TaskOptions) -> None:
        same_limit = options._replace(max_errors=self.options.max_errors)
        if workers is not self.workers or same_limit != self.options:
            self._window_at = None
            self._discard_window()
        self._plan.options = options
        super().reconfigure(workers, options)

    def move_to(self, progress: Progress) -> None:
        assert progress.plan is not None
        self._window_at = None
        if progress.plan is not self._plan:
            self._crashes.forget_batches()
            self._sampler_error = None
        progress.plan.options = self.options
        self._plan, self.progress = progress.plan, progress

    @property
    def _in_order(self) -> bool:
        return self.options.in_order or self._plan.batcher.keeps_order

    def prefetch(self) -> None:
        workers, bundle = self.workers, 1
        jobs = workers.count * workers.prefetch_factor
        if workers.bundle_size > 1 and self._plan.order.is_pure:
            # Bundles grow only while nothing changes, since a change would waste the work on them.
            unchanged_for = self.progress.cursor.batches - self._last_change
            bundle = min(workers.bundle_size, 1 << min(unchanged_for // _STEPS_TO_DOUBLE, 8))
            bundle = max(1, min(bundle, self._plan.most_ahead() // max(1, jobs)))
        self._fill(jobs * bundle, bundle)

    def pending_tasks(self) -> list[Task]:
        return [job.task for job in self._window]

    def has_more(self) -> bool:
        window_at, self._window_at = self._window_at, None
        if _is_stale(window_at, self.progress.cursor):
            self._replan()
        self._fill(1)
        self._window_at = self.progress.cursor
        return bool(self._window or self._sampler_error)

    def next(self) -> Delivery | None:
        cursor, window_at, self._window_at = self.progress.cursor, self._window_at, None
        is_stale = window_at is not cursor and _is_stale(window_at, cursor)
        if is_stale or self._planned_for != self._planning_inputs():
            self._replan()
            self.prefetch()
        elif self._revision != self._edits.revision:
            self._follow_edits()
        if not self._window:
            self._fill(1)
        self._window_at = cursor
        if not self._window and self._sampler_error is not None:
            self._raise_sampler_error()
        if not self._window or (job := self._finished_job(cursor)) is None:
            return None

        self._window_at = None
        self._window.remove(job)
        # No local holds an error: its traceback leads here, and the cycle would keep the iterator.
        task, result = job.task, job.outcome if type(job.outcome) is FetchResult else None
        is_left_out = result is not None and not result.size and bool(result.bad_samples)
        after = cursor.after(task, is_left_out=is_left_out)
        self._plan.order.forget(cursor.position)
        self.prefetch()
        self._window_at = after
        keys = task.keys if result is None or result.keys is None else result.keys
        return job, after, keys, task.pad_to, task.is_filler, task.step_size

    def _finished_job(self, cursor: Cursor) -> Job[Task] | None:
        """Wait for the job to deliver. Those that lose their worker or lack spares are redone."""
        while True:
            try:
                job = self.workers.wait(self._window[:1] if self._in_order else self._window)
            except WorkerLost as lost:
                worker, death = lost.worker, lost.death
            else:
                if job is None or type(job.outcome) not in (OutOfSpares, OutOfSpareNegatives):
                    return job
                self._window_at = None
                task = self._plan.widened(job.task, samples=type(job.outcome) is OutOfSpares)
                self._redo(lambda other: task if other is job else None)  # noqa: B023
                self._window_at = cursor
                continue
            if death and is_guess(death.task):  # the epoch that needs those samples will tell
                death = None
            if death and self._crashes.record(death, cursor.batches, self.options):
                raise death.error()
            if death and self.options.on_error != "raise":
                self.deaths.append(death.message)
            self._window_at = None
            self.workers.replace(worker, new_seed=True)
            self._redo(lambda other: other.task if other.worker == worker else None)  # noqa: B023
            self._window_at = cursor

    def _redo(self, new_task: Callable[[Job[Task]], Task | None]) -> None:
        """Replace each job for which there is a new task, on the same worker."""
        for place, job in enumerate(self._window):
            if (task := new_task(job)) is not None:
                self.workers.discard(job)
                (self._window[place],) = self._submit([task], job.worker)

    def _submit(self, tasks: list[Task], worker: int) -> list[Job[Task]]:
        if not self._crashes:
            return self.workers.submit_bundle(tasks, worker)
        jobs = []
        for task in tasks:
            if (error := self._crashes.error_of(task)) is None:
                jobs.append(self.workers.submit(self._crashes.marked(task), worker))
            else:
                jobs.append(Job(task, worker))
                jobs[-1].finish(error)
        return jobs

    def _planning_inputs(self) -> tuple[object, ...]:
        settings = self._settings
        return settings.batch_size, settings.epoch_stamp, settings.edits, self._plan.basis()

    def _discard_window(self) -> None:
        window, self._window = self._window, []
        for job in window:
            self.workers.discard(job)

    def _replan(self) -> None:
        edits = self._settings.edits
        revision, inputs = edits.revision, self._planning_inputs()
        self._plan.follow(self.progress.cursor)
        self._planned_for, self._edits, self._revision = inputs, edits, revision
        self._discard_window()
        self._last_change = self.progress.cursor.batches
        self.planned_end = None
        self._frontier: int | None = self.progress.cursor.position
        """The position at which the next task begins, or None once the plan has run out."""

    def _follow_edits(self) -> None:
        """Redo only the jobs that read an edited sample, so that the pipeline stays full."""
        self._last_change = self.progress.cursor.batches
        self._revision, changes = self._edits.changes_since(self._revision)
        window = [] if changes is None else self._window
        touched = [self._reads(job).intersection(changes or ()) for job in window]
        # A step's other shards are part of its cut too.
        concerned = [changes or ()] if self._plan.rank.world_size > 1 else touched
        if changes is None or any(changes[index] for indices in concerned for index in indices):
            self._replan()  # an exclusion moves every later cut
            self.prefetch()
            return
        if edited := {job for job, indices in zip(self._window, touched, strict=True) if indices}:
            self._redo(lambda job: self._plan.patched(job.task) if job in edited else None)

    def _reads(self, job: Job[Task]) -> set[int]:
        if job.reads is None:
            job.reads = set(self._plan.indices_read(job.task).tolist())
        return job.reads

    def _fill(self, depth: int, bundle: int = 1) -> None:
        while len(self._window) + bundle <= depth and self._frontier is not None:
            if tasks := [task for _ in range(bundle) if (task := self._cut()) is not None]:
                self._window += self._submit(tasks, self._next_worker())

    def _cut(self) -> Task | None:
        if self._frontier is None:
            return None
        try:
            task = self._plan.cut(self._frontier, self.progress.cursor)
        except Exception as error:  # raised at its turn, after the batches before it
            self._sampler_error, task = error, None
        else:
            self.planned_end = self._frontier if task is None else None
        self._frontier = None if task is None else task.stop
        return task

    def _next_worker(self) -> int:
        count = self.workers.count
        if not self._in_order:
            load = Counter(job.worker for job in self._window)
            # With bundles, every worker may hold more jobs than prefetch_factor.
            least = min(load[worker] for worker in range(count))
            while load[self._turn % count] >= max(least + 1, self.workers.prefetch_factor):
                self._turn += 1
        self._turn += 1
        return (self._turn - 1) % count

    def _raise_sampler_error(self) -> None:
        assert self._sampler_error is not None
        self._frontier = self.progress.cursor.position
        try:
            raise self._sampler_error
        finally:
            self._sampler_error = None


def _is_stale(window_at: Cursor | None, cursor: Cursor) -> bool:
    """Return whether an interrupt left the window half changed, or its last offer undelivered."""
    return window_at is None or window_at[:3] != cursor[:3]
