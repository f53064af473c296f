"""What the engines expect of any kind of workers."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from multiprocessing.util import is_exiting
from typing import Any, Generic, NamedTuple, TypeVar

TaskT = TypeVar("TaskT")
GRACE = 2.0
"""Seconds in which a worker may finish the sample at hand when it is told to stop."""


class Death(NamedTuple):
    """How a worker process died, and what it was doing."""

    message: str
    cause: str
    task: Any
    """None if it was starting or idle."""
    row: int | None
    """The row of the sample that it was reading, if it was reading one."""

    def error(self) -> RuntimeError:
        remedy = "" if self.task is None else "\nCall next() again to go on with a new worker."
        return RuntimeError(self.message + remedy)


class WorkerLost(Exception):
    """Says that a worker's jobs will never finish. `wait` raises it until `replace` is called.

    Without a `death`, an interrupt has left the worker or its connection in an unknown state.
    """

    def __init__(self, worker: int, death: Death | None = None) -> None:
        self.worker, self.death = worker, death


class Job(Generic[TaskT]):
    """A task that was handed to a worker, and in the end what became of it."""

    __slots__ = ("done", "outcome", "reads", "task", "ticket", "worker")

    def __init__(self, task: TaskT, worker: int, ticket: Any = None) -> None:
        self.task, self.worker = task, worker
        self.ticket = ticket
        """Whatever the workers need to follow the job."""
        self.done = False
        self.outcome: Any = None
        self.reads: set[int] | None = None
        """The indices of the task, once the engine has needed them."""

    def finish(self, outcome: object) -> None:
        self.outcome = outcome
        self.done = True


class WorkerPool(ABC):
    """Runs jobs. Dropping the last reference stops it, as `close` does."""

    def __init__(self, count: int, prefetch_factor: int) -> None:
        self.count = count
        self.prefetch_factor = prefetch_factor
        """The jobs that each worker is given ahead of time."""
        self.bundle_size = 1
        """How many tasks are best handed over at once."""
        self._pid = os.getpid()

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @property
    def usable(self) -> bool:
        """False once closed or broken, and in a forked child, which has none of the workers."""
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
        """One of `jobs` that is done, or None if the workers were closed meanwhile."""

    def discard(self, job: Job[Any]) -> None:  # noqa: B027
        """The job's result is not wanted, and work on it may stop."""

    def discard_all(self) -> None:  # noqa: B027
        """No result is wanted of any job so far, because another epoch begins."""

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
