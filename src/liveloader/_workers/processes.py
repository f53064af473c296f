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

from .._randomness import mix
from .._types import Made
from .base import GRACE, Job, TaskT, WorkerLost, Workers, end_thread_at_exit, timeout_error
from .child import Launch
from .handle import Handle
from .pinning import limit_intraop_threads

_PULSE = 0.25
"""Seconds between checks for a dead worker whose connection some other process holds open."""
_MAX_UNSENT = 256 << 20
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
"""Unlike epoll, poll keeps nothing in the kernel that a forked child would share."""


class Processes(Workers):
    """Each worker does its own jobs in turn, so its random streams are those of torch's worker."""

    def __init__(
        self,
        launch: Launch,
        prefetch_factor: int,
        timeout: float,
        context: Any,
        pin: Callable[[Made], Made] | None,
    ) -> None:
        super().__init__(launch.num_workers, prefetch_factor)
        self._timeout, self._launch, self._replaced = timeout, launch, 0
        self._crew = crew = _Crew(context or torch.multiprocessing, pin)
        # This runs before multiprocessing's own exit handler, which would send SIGTERM and wait.
        self._finalizer = Finalize(self, crew.stop, exitpriority=0)
        try:
            end_thread_at_exit()
            crew.start(launch)
            end_thread_at_exit()
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self._crew.closed

    @property
    def usable(self) -> bool:
        handles = self._crew.handles
        return super().usable and all(h.process.is_alive() and not h.is_lost for h in handles)

    @property
    def processes(self) -> list[Any]:
        return [handle.process for handle in self._crew.handles]

    def submit(self, task: TaskT, worker: int) -> Job[TaskT]:
        self._refuse_after_fork()
        return self._crew.handles[worker].submit(task)

    def wait(self, jobs: Sequence[Job[TaskT]]) -> Job[TaskT] | None:
        self._refuse_after_fork()
        crew, last_arrival = self._crew, time.monotonic()
        arrived = last_arrival >= crew.next_check and crew.progress(0)
        while not crew.closed:
            for job in jobs:
                if job.done:
                    crew.handles[job.worker].collect(job)
                    return job
            for handle in crew.handles:
                if handle.is_lost and not crew.closed:
                    raise WorkerLost(handle.worker, handle.death)
            now = time.monotonic()
            last_arrival = now if arrived else last_arrival  # as in torch, any result counts
            left = last_arrival + self._timeout - now if self._timeout else _PULSE
            if left <= 0:
                awaited = sorted({job.worker for job in jobs})
                detail = "\n".join(crew.handles[worker].whereabouts() for worker in awaited)
                raise timeout_error(self._timeout, detail.rstrip())
            arrived = crew.progress(min(left, _PULSE))
        return None

    def discard(self, job: Job[Any]) -> None:
        self._crew.handles[job.worker].discard(job, call_off=True)

    def discard_all(self) -> None:
        # torch's persistent workers finish what they were given, and draw random numbers for it.
        for handle in self._crew.handles:
            for job in list(handle.jobs.values()):
                handle.discard(job, call_off=False)

    def replace(self, worker: int, *, new_seed: bool) -> None:
        launch, self._replaced = self._launch, self._replaced + 1
        if new_seed:  # or it would repeat the draws of the worker before it
            launch = launch._replace(base_seed=mix(launch.base_seed, self._replaced))
        self._crew.replace(worker, launch)

    def close(self) -> None:
        self._crew.closed = True
        if self._pid == os.getpid() and self._finalizer.still_active():
            self._crew.stop()
            self._finalizer.cancel()  # only now, so that it makes up for an interrupted stop


class _Crew:
    """The processes and their connections. It outlives `Processes` just long enough to stop."""

    def __init__(self, context: Any, pin: Callable[[Made], Made] | None) -> None:
        self._context, self._pin = context, pin
        self.handles: list[Handle] = []
        self.closed = False
        self.next_check = 0.0
        self._retired: list[Handle] = []
        """Replaced workers, whose connections only the thread that polls may close."""
        self._selector = _Selector()
        self._selected: list[tuple[Handle, bool]] = []
        self._starting, self._polling = threading.RLock(), threading.RLock()
        self._pinner: threading.Thread | None = None
        self._pinned = threading.Semaphore(0)

    def start(self, launch: Launch) -> None:
        with self._starting:
            for worker in range(0 if self.closed else launch.num_workers):
                self._hand_over(down_to=_MAX_UNSENT)
                self.handles.append(Handle(self._context, worker, launch))
            self._hand_over(down_to=0)
            if self._pin is not None:
                pinner = threading.Thread(target=self._pin_arrivals, name="liveloader-pin")
                pinner.daemon = True
                pinner.start()
                self._pinner = pinner

    def replace(self, worker: int, launch: Launch) -> None:
        with self._starting:
            if not self.closed:
                old = self.handles[worker]
                old.ask_to_stop()
                old.reap(0)
                self.handles[worker] = Handle(self._context, worker, launch)
                self._retired.append(old)

    def _hand_over(self, down_to: int) -> None:
        """Send the pickled dataset to workers that start side by side and read it when they can."""
        while sum(len(part) for handle in self.handles for part in handle.channel.unsent) > down_to:
            for handle in self.handles:
                if not handle.process.is_alive():
                    handle.channel.unsent.clear()
                if handle.channel.unsent:
                    handle.flush(patience=0.01)

    def progress(self, patience: float) -> bool:
        """Wait a while for any job to be done. True if one was."""
        if self._pinner is not None:
            return bool(patience) and self._pinned.acquire(timeout=patience)
        return self._poll(patience, _finish)

    def _pin_arrivals(self) -> None:
        limit_intraop_threads()
        while not self.closed:
            self._poll(_PULSE, self._finish_pinned)

    def _finish_pinned(self, handle: Handle, job: Job[Any], answer: Any) -> None:
        assert self._pin is not None
        outcome = handle.unpack(answer)
        try:
            job.finish(self._pin(outcome) if isinstance(outcome, Made) else outcome)
        except Exception as error:
            job.finish(error)
        self._pinned.release()

    def _poll(self, patience: float, finish: Callable[[Handle, Job[Any], Any], None]) -> bool:
        finished = False
        with self._polling:
            if self.closed:
                return False
            while self._retired:
                self._retired.pop().release()
            for key, events in self._current_selector().select(patience):
                if events & selectors.EVENT_WRITE:
                    key.data.flush()
                finished |= key.data.receive(finish)
            if (now := time.monotonic()) >= self.next_check:
                self.next_check = now + _PULSE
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
            deadline = time.monotonic() + GRACE
            try:
                for handle in self.handles:
                    handle.ask_to_stop()
                for handle in self.handles:
                    handle.reap(deadline - time.monotonic())
            except BaseException:  # a second Ctrl-C: the exit handler must find none to wait for
                for handle in self.handles:
                    handle.process.kill()
                raise
        if self._pinner is not None and self._pinner is not threading.current_thread():
            self._pinner.join()
        with self._polling:
            self._selector.close()
            for handle in (*self.handles, *self._retired):
                handle.release()


def _finish(handle: Handle, job: Job[Any], answer: Any) -> None:
    job.finish(answer)
