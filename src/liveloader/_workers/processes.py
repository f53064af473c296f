"""Worker processes, for everything that runs the user's code."""

from __future__ import annotations

import os
import selectors
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from typing import Any

import torch.multiprocessing

from .._compat.torch_core import limit_intraop_threads
from .._compat.torch_data import check_worker_info
from .._types import FetchResult, is_guess
from .._util.compile_clock import left_after_compiling
from .._util.rng import mix
from .base import (
    STOP_TIMEOUT,
    Job,
    TaskT,
    WorkerLost,
    WorkerPool,
    end_thread_at_exit,
    timeout_error,
)
from .process_handle import ProcessHandle
from .shared_memory import SpareSegments
from .worker_main import WorkerSpec

_POLL_SECONDS = 0.25
"""The seconds between checks for a dead worker whose connection another process holds open."""
_MAX_UNSENT = 256 << 20
# Unlike epoll, poll keeps nothing in the kernel that a forked child would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class ProcessPool(WorkerPool):
    """A pool of processes. Each runs its own jobs in turn, and so draws as torch's worker does."""

    def __init__(
        self,
        worker_spec: WorkerSpec,
        prefetch_factor: int,
        timeout: float,
        context: Any,
        pin: Callable[[FetchResult], FetchResult] | None,
        spares: SpareSegments,
    ) -> None:
        super().__init__(worker_spec.num_workers, prefetch_factor)
        check_worker_info()
        self._timeout, self._worker_spec, self._replaced = timeout, worker_spec, 0
        self._group = group = _WorkerProcesses(context or torch.multiprocessing, pin, spares)
        # This runs before multiprocessing's own exit handler, which would send SIGTERM and wait.
        self._finalizer = Finalize(self, group.stop, exitpriority=0)
        try:
            end_thread_at_exit()
            group.start(worker_spec)
            end_thread_at_exit()
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self._group.closed

    @property
    def usable(self) -> bool:
        handles = self._group.handles
        return super().usable and all(h.process.is_alive() and not h.is_lost for h in handles)

    @property
    def processes(self) -> list[Any]:
        return [handle.process for handle in self._group.handles]

    def submit(self, task: TaskT, worker: int) -> Job[TaskT]:
        self._refuse_after_fork()
        return self._group.handles[worker].submit(task)

    def wait(self, jobs: Sequence[Job[TaskT]]) -> Job[TaskT] | None:
        self._refuse_after_fork()
        group, last_arrival = self._group, time.monotonic()
        arrived = last_arrival >= group.next_check and group.wait_for_any(0)
        while not group.closed:
            for job in jobs:
                if job.done:
                    group.handles[job.worker].collect(job)
                    return job
            for handle in group.handles:
                if handle.is_lost and not group.closed:
                    raise WorkerLost(handle.worker, handle.death)
            now = time.monotonic()
            last_arrival = now if arrived else last_arrival  # as in torch, any result counts
            left = last_arrival + self._timeout - now if self._timeout else _POLL_SECONDS
            if left <= 0:
                busy_until = max(group.handles[job.worker].compiling_until() for job in jobs)
                left = left_after_compiling(self._timeout, busy_until)
            if left <= 0:
                awaited = sorted({job.worker for job in jobs})
                detail = "\n".join(group.handles[worker].describe() for worker in awaited)
                raise timeout_error(self._timeout, detail.rstrip())
            arrived = group.wait_for_any(min(left, _POLL_SECONDS))
        return None

    def discard(self, job: Job[Any]) -> None:
        self._group.handles[job.worker].discard(job, cancel=True)

    def discard_all(self) -> None:
        # torch's persistent workers finish what they were given, and draw random numbers for it.
        for handle in self._group.handles:
            for job in list(handle.jobs.values()):
                if not is_guess(job.task):
                    handle.discard(job, cancel=False)

    def replace(self, worker: int, *, new_seed: bool) -> None:
        worker_spec, self._replaced = self._worker_spec, self._replaced + 1
        if new_seed:  # or it would repeat the draws of the worker before it
            worker_spec = worker_spec._replace(base_seed=mix(worker_spec.base_seed, self._replaced))
        self._group.replace(worker, worker_spec)

    def close(self) -> None:
        self._group.closed = True
        if self._pid == os.getpid() and self._finalizer.still_active():
            self._group.stop()
            self._finalizer.cancel()  # only now, so that it makes up for an interrupted stop


class _WorkerProcesses:
    """A pool's processes and connections, which outlive the pool just long enough to stop."""

    def __init__(
        self, context: Any, pin: Callable[[FetchResult], FetchResult] | None, spares: SpareSegments
    ) -> None:
        self._context, self._pin, self._spares = context, pin, spares
        self.handles: list[ProcessHandle] = []
        self.closed = False
        self.next_check = 0.0
        self._retired: list[ProcessHandle] = []
        """The replaced workers, whose connections only the thread that polls may close."""
        self._selector = _Selector()
        self._selected: list[tuple[ProcessHandle, bool]] = []
        self._starting, self._polling = threading.RLock(), threading.RLock()
        self._pin_thread: threading.Thread | None = None
        self._pinned = threading.Semaphore(0)

    def start(self, worker_spec: WorkerSpec) -> None:
        with self._starting:
            spares = self._spares.take()
            for worker in range(0 if self.closed else worker_spec.num_workers):
                self._send_specs(down_to=_MAX_UNSENT)
                own = spares.pop() if spares else []
                self.handles.append(ProcessHandle(self._context, worker, worker_spec, own))
            self._send_specs(down_to=0)
            if self._pin is not None:
                thread = threading.Thread(target=self._pin_loop, name="liveloader-pin", daemon=True)
                thread.start()
                self._pin_thread = thread

    def replace(self, worker: int, worker_spec: WorkerSpec) -> None:
        with self._starting:
            if not self.closed:
                old = self.handles[worker]
                old.ask_to_stop()
                old.reap(0)
                self.handles[worker] = ProcessHandle(self._context, worker, worker_spec, [])
                self._retired.append(old)

    def _send_specs(self, down_to: int) -> None:
        """Send the pickled dataset to workers that start side by side and read it when they can."""
        while sum(len(part) for handle in self.handles for part in handle.channel.unsent) > down_to:
            for handle in self.handles:
                if not handle.process.is_alive():
                    handle.channel.unsent.clear()
                if handle.channel.unsent:
                    handle.flush(timeout=0.01)

    def wait_for_any(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for any job to finish, and return whether one did."""
        if self._pin_thread is not None:
            return bool(timeout) and self._pinned.acquire(timeout=timeout)
        return self._poll(timeout)

    def _pin_loop(self) -> None:
        limit_intraop_threads()
        while not self.closed:
            self._poll(_POLL_SECONDS)

    def _finish(self, handle: ProcessHandle, job: Job[Any], reply: Any) -> None:
        if self._pin is None:
            job.finish(reply)
            return
        outcome = handle.unpack(reply)
        try:
            job.finish(self._pin(outcome) if isinstance(outcome, FetchResult) else outcome)
        except Exception as error:
            job.finish(error)
        self._pinned.release()

    def _poll(self, timeout: float) -> bool:
        finished = False
        with self._polling:
            if self.closed:
                return False
            while self._retired:
                self._retired.pop().release()
            for key, events in self._current_selector().select(timeout):
                if events & selectors.EVENT_WRITE:
                    key.data.flush()
                finished |= key.data.receive(self._finish)
            if (now := time.monotonic()) >= self.next_check:
                self.next_check = now + _POLL_SECONDS
                for handle in self.handles:
                    if not (handle.is_lost or handle.process.is_alive()):
                        handle.record_death()
        return finished

    def _current_selector(self) -> selectors.BaseSelector:
        wanted = [(h, bool(h.channel.unsent)) for h in self.handles if not h.is_lost]
        if wanted != self._selected:
            selector = _Selector()
            for handle, is_writing in wanted:
                events = selectors.EVENT_READ | (selectors.EVENT_WRITE * is_writing)
                selector.register(handle.channel.socket, events, handle)
            old, self._selector, self._selected = self._selector, selector, wanted
            old.close()  # it refers to itself, and to the handles
        return self._selector

    def stop(self) -> None:
        self.closed = True
        with self._starting:
            deadline = time.monotonic() + STOP_TIMEOUT
            try:
                for handle in self.handles:
                    handle.ask_to_stop()
                for handle in self.handles:
                    handle.reap(deadline - time.monotonic())
            except BaseException:  # a second Ctrl-C: the exit handler must find none to wait for
                for handle in self.handles:
                    handle.process.kill()
                raise
        if self._pin_thread is not None and self._pin_thread is not threading.current_thread():
            self._pin_thread.join()
        with self._polling:
            self._selector.close()
            for handle in self._retired:
                handle.release()
            spares = [handle.release() for handle in self.handles]
            if all(handle.process.exitcode == 0 for handle in self.handles):
                self._spares.keep(spares)
