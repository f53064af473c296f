"""The interface that the engines expect of every worker pool."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from multiprocessing.util import is_exiting
from typing import Any, Generic, NamedTuple, TypeVar

TaskT = TypeVar("TaskT")
STOP_TIMEOUT = 2.0
"""The seconds in which a worker may finish its current sample after it is asked to stop."""


class Death(NamedTuple):
    """A record of how a worker process died, and what it was doing."""

    message: str
    cause: str
    task: Any
    """The task that the worker was running, or None if it was starting or idle."""
    row: int | None
    """The row of the sample that the worker was reading, or None."""

    def error(self) -> RuntimeError:
        remedy = "" if self.task is None else "\nCall next() again to go on with a new worker."
        return RuntimeError(self.message + remedy)


class WorkerLost(Exception):
    """The signal that a worker's jobs will never finish. `wait` raises it until `replace`.

    Without a `death`, an interrupt has left the worker or its connection in an unknown state.
    """

    def __init__(self, worker: int, death: Death | None = None) -> None:
        self.worker, self.death = worker, death


class Job(Generic[TaskT]):
    """A task that was submitted to a worker, and in the end its result or error."""

    __slots__ = ("done", "outcome", "reads", "task", "ticket", "worker")

    def __init__(self, task: TaskT, worker: int, ticket: Any = None) -> None:
        self.task, self.worker = task, worker
        self.ticket = ticket
        """The pool's own handle on the job: a number for processes, and a lock for threads."""
        self.done = False
        self.outcome: Any = None
        self.reads: set[int] | None = None
        """The dataset indices that the task reads, once the engine has needed them."""

    def finish(self, outcome: object) -> None:
        self.outcome = outcome
        self.done = True


class WorkerPool(ABC):
    """A set of workers that run jobs. Dropping the last reference stops them, as `close` does."""

    def __init__(self, count: int, prefetch_factor: int) -> None:
        self.count = count
        self.prefetch_factor = prefetch_factor
        """The number of jobs that each worker is given ahead of time."""
        self.bundle_size = 1
        """The number of tasks that are best submitted at once."""
        self._pid = os.getpid()

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @property
    def usable(self) -> bool:
        """Whether the pool can run jobs: not once closed or broken, nor in a forked child."""
        return not self.closed and self._pid == os.getpid()

    @property
    def processes(self) -> list[Any]:
        return []

    @abstractmethod
    def submit(self, task: TaskT, worker: int) -> Job[TaskT]: ...

    def submit_bundle(self, tasks: Sequence[TaskT], worker: int) -> list[Job[TaskT]]:
        return [self.submit(task, worker) for task in tasks]

    @abstractmethod
    def wait(self, jobs: Sequence[Job[TaskT]]) -> Job[TaskT] | None:
        """Wait for one of `jobs` and return it, or None if the pool was closed meanwhile."""

    def discard(self, job: Job[Any]) -> None:  # noqa: B027
        """Drop a job's result, and let work on the job stop."""

    def discard_all(self) -> None:  # noqa: B027
        """Drop the results of all jobs so far but guesses, because another epoch begins."""

    def replace(self, worker: int, *, new_seed: bool) -> None:  # noqa: B027
        """Put a new worker in the place of a lost one, whose jobs must be submitted again."""

    @abstractmethod
    def close(self) -> None: ...

    def _refuse_after_fork(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError(
                "This DataLoader iterator was made before a fork, and its workers belong to the "
                "parent process. Call iter() on the loader again in this process."
            )


def end_thread_at_exit() -> None:
    """End a daemon thread that starts workers when the exit handler that stops them has run."""
    if is_exiting() and threading.current_thread().daemon:
        raise SystemExit


def timeout_error(seconds: float, detail: str) -> RuntimeError:
    return RuntimeError(
        f"DataLoader timed out after {seconds} seconds. Raise timeout= if a batch can take so "
        f"long, or call next() again to keep waiting.\n{detail}"
    )
