"""Worker threads, for fused pipelines."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any

from .._compat.torch_core import limit_intraop_threads
from .._types import BundlingFetcher, Fetcher, FetchResult, NeedsCaller
from .._util.compile_clock import compiling, left_after_compiling
from .._util.exiting import start_and_join_at_exit
from .._util.messages import name_keys
from .._util.rng import WorkerThread
from .base import STOP_TIMEOUT, Job, TaskT, WorkerPool, end_thread_at_exit, timeout_error

_BUNDLE_SECONDS = 0.002
"""The time to aim at for a bundle of batches. A GIL handover takes as long as one small batch."""
_MAX_BUNDLE = 16
_MAX_BUNDLE_BYTES = 8 << 20


class ThreadPool(WorkerPool):
    """A pool of threads, for a fetcher that releases the GIL and runs none of the user's code.

    The threads share one queue, since which of them makes a batch has no bearing on it.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        count: int,
        prefetch_factor: int,
        timeout: float,
        pin: Callable[[FetchResult], FetchResult] | None,
    ) -> None:
        super().__init__(count, prefetch_factor)
        self._timeout = timeout
        self._state = state = _ThreadState(fetcher, pin)
        # Unlike weakref.finalize, this does nothing in a forked child, yet runs at a worker's exit.
        self._finalizer = Finalize(self, state.stop, exitpriority=0)
        end_thread_at_exit()
        for _ in range(count):
            thread = WorkerThread(target=state.serve, name="liveloader", daemon=True)
            start_and_join_at_exit(thread)
            state.threads.append(thread)

    @property
    def closed(self) -> bool:
        return self._state.closed

    def submit(self, task: TaskT, worker: int) -> Job[TaskT]:
        return self.submit_bundle([task], worker)[0]

    def submit_bundle(self, tasks: Sequence[TaskT], worker: int) -> list[Job[TaskT]]:
        unfinished = threading.Lock()
        unfinished.acquire()
        jobs = [Job(task, worker, unfinished) for task in tasks]
        self._state.queue.put(jobs)
        self.bundle_size = self._state.bundle_size
        return jobs

    def wait(self, jobs: Sequence[Job[Any]]) -> Job[Any] | None:
        job = jobs[0]
        if not job.done:
            self._refuse_after_fork()
            if self.closed:
                return None
            left = self._timeout or -1
            while not job.ticket.acquire(timeout=left):
                if (left := left_after_compiling(self._timeout, compiling.busy_until)) <= 0:
                    detail = f"It was waiting for the samples {name_keys(job.task.keys)}."
                    raise timeout_error(self._timeout, detail)
            if not job.done:
                return None
        if type(job.outcome) is NeedsCaller:
            try:
                job.outcome = self._state.pinned(self._state.fetcher(job.task))
            except Exception as error:
                job.outcome = error
        return job

    def discard(self, job: Job[Any]) -> None:
        job.done = True

    def close(self) -> None:
        self._state.closed = True
        self._finalizer()

    def close_without_waiting(self) -> list[threading.Thread]:
        """Have each thread end after the job that it has begun. The caller must join them."""
        self._state.ask_to_stop()
        self._finalizer.cancel()
        return self._state.threads


def join_threads(threads: Sequence[threading.Thread]) -> None:
    if threading.current_thread() not in threads:  # garbage is collected on any thread
        deadline = time.monotonic() + STOP_TIMEOUT  # one may be stuck in reading a file
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


class _ThreadState:
    """The state that the threads share. They hold no `ThreadPool`, so dropping it stops them."""

    def __init__(self, fetcher: Fetcher, pin: Callable[[FetchResult], FetchResult] | None) -> None:
        self.queue: SimpleQueue[list[Job[Any]] | None] = SimpleQueue()
        self.bundle_size = 1
        self.threads: list[threading.Thread] = []
        self.closed = False
        self.fetcher, self._pin = fetcher, pin
        self._bundler = fetcher if isinstance(fetcher, BundlingFetcher) else None

    def serve(self) -> None:
        limit_intraop_threads()
        while (jobs := self.queue.get()) is not None:
            self._run_bundle([] if self.closed else [job for job in jobs if not job.done])
            jobs[0].ticket.release()
            del jobs  # or their buffers would stay in use while this thread is idle
        self.queue.put(None)  # for the next thread, which may not even have started yet

    def pinned(self, result: FetchResult) -> FetchResult:
        return result if self._pin is None else self._pin(result)

    def _run_bundle(self, jobs: list[Job[Any]]) -> None:
        started, bundled = time.thread_time(), None
        if len(jobs) > 1 and self._bundler is not None:
            with contextlib.suppress(BaseException):  # it comes again, for the task at fault alone
                bundled = self._bundler.together([job.task for job in jobs])
        for number, job in enumerate(jobs):
            try:
                job.finish(
                    self.pinned(self.fetcher(job.task) if bundled is None else bundled[number])
                )
            except BaseException as error:
                job.finish(error)
        if jobs and self._bundler is not None:
            affordable = _BUNDLE_SECONDS * len(jobs) / max(time.thread_time() - started, 1e-6)
            fitting = _MAX_BUNDLE_BYTES / max(self._bundler.bytes_of(jobs[0].task), 1)
            most = int(min(affordable, fitting, _MAX_BUNDLE))
            # Powers of two, so that buffers come in few sizes.
            self.bundle_size = 1 << max(0, most.bit_length() - 1)

    def ask_to_stop(self) -> None:
        self.closed = True
        self.queue.put(None)

    def stop(self) -> None:
        self.ask_to_stop()
        join_threads(self.threads)
