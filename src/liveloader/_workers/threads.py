from __future__ import annotations

import threading
from collections.abc import Sequence
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any

from .._messages import name_keys
from .._types import Maker
from .base import Job, TaskT, Workers, timeout_error


class Threads(Workers):
    """For a maker that releases the GIL and runs none of the user's code.

    The threads share one queue, since which of them makes a batch has no bearing on it.
    """

    def __init__(self, maker: Maker, count: int, prefetch_factor: int, timeout: float) -> None:
        super().__init__(count, prefetch_factor)
        self._timeout = timeout
        self._queue: SimpleQueue[Job[Any] | None] = SimpleQueue()
        threads: list[threading.Thread] = []
        # Unlike weakref.finalize, this does nothing in a forked child, yet runs at a worker's exit.
        self._stop = Finalize(self, _stop, (self._queue, threads), exitpriority=0)
        for _ in range(count):
            thread = threading.Thread(
                target=_serve, args=(self._queue, maker), name="liveloader", daemon=True
            )
            thread.start()
            threads.append(thread)

    def submit(self, task: TaskT, worker: int) -> Job[TaskT]:
        unfinished = threading.Lock()
        unfinished.acquire()
        job = Job(task, worker, unfinished)
        self._queue.put(job)
        return job

    def wait(self, jobs: Sequence[Job[Any]]) -> Job[Any] | None:
        job = jobs[0]
        if not job.done:
            self._refuse_after_fork()
            if self.closed:
                return None
            if not job.ticket.acquire(timeout=self._timeout or -1):
                detail = f"It was waiting for the samples {name_keys(job.task.keys)}."
                raise timeout_error(self._timeout, detail)
        return job

    def discard(self, job: Job[Any]) -> None:
        job.done = True

    def close(self) -> None:
        super().close()
        self._stop()


def _serve(queue: SimpleQueue[Job[Any] | None], maker: Maker) -> None:
    while (job := queue.get()) is not None:
        if not job.done:
            try:
                job.finish(maker(job.task))
            except BaseException as error:
                job.finish(error)
        job.ticket.release()
        del job  # or its batch would stay on loan while this thread is idle


def _stop(queue: SimpleQueue[Job[Any] | None], threads: list[threading.Thread]) -> None:
    for _ in threads:
        queue.put(None)
    if threading.current_thread() not in threads:  # garbage is collected on any thread
        for thread in threads:
            thread.join()
