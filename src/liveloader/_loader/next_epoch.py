"""Prefetching across the end of an epoch, so that the images of the next one's start are ready."""

from __future__ import annotations

import contextlib
import copy
import threading
import time
import weakref
from collections.abc import Sequence
from multiprocessing.util import Finalize

from .._edits.weights import Weights
from .._engine.base import Progress
from .._fetch.guesses import Guess, Guesses, place_of
from .._plan.batchers import EpochSpec
from .._plan.plan import Plan
from .._plan.samplers import guessed_batcher
from .._plan.settings import TaskOptions
from .._tree.block_stores import stores_in
from .._types import Task
from .._workers.base import STOP_TIMEOUT, Job, WorkerPool
from .._workers.threads import ThreadPool, join_threads
from .config import LoaderConfig
from .seeds import order_seed, seed_epoch
from .worker_setup import WorkerSetup


def may_guess(progress: Progress, setup: WorkerSetup) -> bool:
    """Say whether the epoch after this one can be foreseen, and has work to do ahead of time."""
    # Processes that end with the epoch could hand nothing to those of the next.
    lasts = setup.persistent or isinstance(setup.workers, ThreadPool)
    return setup.has_pipelines and lasts and progress.seed is not None


def first_tasks(
    config: LoaderConfig, running: Progress, stop: int, epoch: int, weights: Weights
) -> list[Task]:
    """Return each worker's likely first task of `epoch`, if the running one ends at `stop`.

    This changes no sampler, generator or weight. Where that cannot be done, there are no tasks.
    """
    seed, settings = config.options.seed, running.settings
    if running.plan is None or seed is None or config.has_own_batches:
        return []
    if stores_in(running.plan.batcher.dataset):  # a guess must not download blocks, or evict any
        return []
    own = order_seed(seed, epoch, 0), None, copy.copy(weights), config.options.label_field
    spec = EpochSpec(config.dataset, settings, running.plan.rank, *own)
    if (batcher := guessed_batcher(config.key_sampler, spec, running.plan.order, stop)) is None:
        return []
    plan = Plan(batcher)
    plan.options = TaskOptions(pad_last=config.options.pad_last)
    progress = Progress(epoch, seed, settings, plan, config.num_workers, running.numbers)
    seed_epoch(config, progress, None)
    tasks: list[Task] = []
    while len(tasks) < config.num_workers:
        if (task := plan.cut(tasks[-1].stop if tasks else 0, progress.cursor)) is None:
            break
        tasks.append(task._replace(is_guess=True))
    return tasks


class NextEpochPrefetcher:
    """Gives an epoch's workers one guess each at the next epoch, after their last jobs of this one.

    Whether a guess is right is decided where it is used, in `_fetch/guesses.py`. This class only
    starts guesses, and sees to it that their threads end and their memory is freed.
    """

    def __init__(self, guesses: Guesses) -> None:
        self._guesses = guesses
        """Those of threads. A worker process holds its own."""
        self._jobs: list[tuple[Job[Task], Guess | None]] = []
        self._workers: weakref.ref[WorkerPool] | None = None
        self._leaving: Finalize | None = None
        """Stops the threads that have outlived their epoch: when called, dropped, or at exit."""

    def begin(
        self,
        config: LoaderConfig,
        running: Progress,
        stop: int,
        epoch: int,
        weights: Weights,
        workers: WorkerPool,
    ) -> None:
        """Guess at `epoch` in place of earlier guesses. What goes wrong is for it to raise."""
        self.cancel()
        self._workers = weakref.ref(workers)
        with contextlib.suppress(Exception):
            for worker, task in enumerate(first_tasks(config, running, stop, epoch, weights)):
                guess = self._guesses.add(task) if isinstance(workers, ThreadPool) else None
                self._jobs.append((workers.submit(task, worker % workers.count), guess))

    def end_epoch(self, setup: WorkerSetup) -> None:
        """Wait until no thread reads the user's memory any more, which may now be unmapped."""
        if self._run_on(setup.workers):
            deadline = time.monotonic() + STOP_TIMEOUT
            for job, guess in self._jobs:
                if guess is not None and not (job.done or guess.is_cancelled):
                    guess.wait_until_read(max(0, deadline - time.monotonic()))
        if not setup.persistent:
            self.release(setup.workers)

    def release(self, workers: WorkerPool) -> None:
        """Close a pool of threads that has guesses to finish, which it then does on its own."""
        if isinstance(workers, ThreadPool) and self._run_on(workers):
            self._join()
            threads = workers.close_without_waiting()
            guesses = [guess for _, guess in self._jobs if guess is not None]
            self._leaving = Finalize(self, _stop, (guesses, threads), exitpriority=0)

    def keep_only(self, tasks: Sequence[Task]) -> None:
        """Cancel the guesses that are for none of the tasks with which an epoch has begun."""
        wanted = set(map(place_of, tasks)) if self._jobs else ()
        jobs, self._jobs = self._jobs, []
        for job, guess in jobs:
            if place_of(job.task) in wanted:
                self._jobs.append((job, guess))
            else:
                self._discard(job)

    def cancel(self) -> None:
        self.keep_only(())
        self._guesses.clear()

    def close(self) -> None:
        self.cancel()
        self._join()

    def _run_on(self, workers: WorkerPool) -> bool:
        is_theirs = self._workers is not None and self._workers() is workers
        return is_theirs and bool(self._jobs) and workers.usable

    def _discard(self, job: Job[Task]) -> None:
        self._guesses.cancel(job.task)
        workers = None if self._workers is None else self._workers()
        if workers is not None and workers.usable:
            workers.discard(job)

    def _join(self) -> None:
        if self._leaving is not None:
            self._leaving()


def _stop(guesses: list[Guess], threads: list[threading.Thread]) -> None:
    for guess in guesses:
        guess.cancel()
    join_threads(threads)
