"""Worker processes, for everything that runs the user's code."""

from __future__ import annotations

import selectors
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from typing import Any

import torch.multiprocessing

from .._types import Made
from .base import Job, TaskT, Workers, timeout_error
from .child import Launch
from .handle import Handle
from .pinning import limit_intraop_threads

_PULSE = 0.25
"""Seconds between checks for a dead worker whose connection some other process holds open."""
_GRACE = 2.0
"""Seconds in which a worker may finish the sample at hand when it is told to stop."""
_MAX_UNSENT = 256 << 20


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
        self._timeout = timeout
        self._crew = crew = _Crew()
        # This runs before multiprocessing's own exit handler, which would send SIGTERM and wait.
        self._stop = Finalize(self, crew.stop, exitpriority=0)
        try:
            crew.start(context or torch.multiprocessing, launch, pin)
        except BaseException:
            self.close()
            raise

    @property
    def usable(self) -> bool:
        alive = super().usable and all(process.is_alive() for process in self.processes)
        return alive and self._crew.death is None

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
        while not self.closed:
            if crew.death is not None:
                self._stop()
                raise RuntimeError(crew.death)
            for job in jobs:
                if job.done:
                    crew.handles[job.worker].collect(job)
                    return job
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

    def close(self) -> None:
        super().close()
        self._stop()


class _Crew:
    """The processes and their connections. It outlives `Processes` just long enough to stop."""

    def __init__(self) -> None:
        self.handles: list[Handle] = []
        self.death: str | None = None
        # Unlike epoll, poll keeps nothing in the kernel that a forked child would share.
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._writing: set[Handle] = set()
        self._polling = threading.RLock()
        self.next_check = 0.0
        self._stopping = False
        self._pinner: threading.Thread | None = None
        self._pinned = threading.Semaphore(0)

    def start(self, context: Any, launch: Launch, pin: Callable[[Made], Made] | None) -> None:
        for worker in range(launch.num_workers):
            self._hand_over(down_to=_MAX_UNSENT)
            handle = Handle(context, worker, launch)
            self.handles.append(handle)
            self._selector.register(handle.channel.socket, selectors.EVENT_READ, handle)
        self._hand_over(down_to=0)
        if pin is not None:
            self._pinner = threading.Thread(
                target=self._pin_arrivals, args=(pin,), name="liveloader-pin", daemon=True
            )
            self._pinner.start()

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
        answered = self._poll(patience)
        for job, answer in answered:
            job.finish(answer)
        return bool(answered)

    def _pin_arrivals(self, pin: Callable[[Made], Made]) -> None:
        limit_intraop_threads()
        while not self._stopping and self.death is None:
            for job, answer in self._poll(_PULSE):
                outcome = self.handles[job.worker].unpack(answer)
                try:
                    job.finish(pin(outcome) if isinstance(outcome, Made) else outcome)
                except Exception as error:
                    job.finish(error)
                del outcome, job
                self._pinned.release()

    def _poll(self, patience: float) -> list[tuple[Job[Any], Any]]:
        answered = []
        with self._polling:
            if self._stopping or self.death is not None:
                return []
            for handle in self.handles:
                if bool(handle.channel.unsent) != (handle in self._writing):
                    self._writing ^= {handle}
                    writing = selectors.EVENT_WRITE if handle in self._writing else 0
                    events = selectors.EVENT_READ | writing
                    self._selector.modify(handle.channel.socket, events, handle)
            for key, events in self._selector.select(patience):
                try:
                    if events & selectors.EVENT_WRITE:
                        key.data.flush()
                    answered += key.data.receive()
                except EOFError:
                    self._mourn(key.data)
                except OSError as error:
                    self.death = str(error)
            if (now := time.monotonic()) >= self.next_check:
                self.next_check = now + _PULSE
                for handle in self.handles:
                    if not handle.process.is_alive():
                        self._mourn(handle)
        return answered

    def _mourn(self, handle: Handle) -> None:
        if self.death is None and not self._stopping:
            self.death = handle.obituary()

    def stop(self) -> None:
        self._stopping = True
        for handle in self.handles:
            handle.ask_to_stop()
        deadline = time.monotonic() + (_GRACE if self.death is None else _PULSE)
        for handle in self.handles:
            handle.reap(deadline - time.monotonic())
        if self._pinner is not None and self._pinner is not threading.current_thread():
            self._pinner.join()
        with self._polling:
            self._selector.close()
            for handle in self.handles:
                handle.release()
