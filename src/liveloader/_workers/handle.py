"""One worker process, as its parent sees it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._messages import add_note, name_key, name_keys
from .._types import FIRST_NEGATIVE, Made, Task, listed
from . import child, signals
from .base import Job
from .board import IDLE, NO_ROW, Board
from .channel import Channel
from .failures import explain_unpicklable
from .parcels import Parcel, dump_task
from .segments import Lender, News

_STACK_PATIENCE = 0.5

_parent_ends: weakref.WeakSet[Any] = weakref.WeakSet()
_starting = threading.RLock()
"""From Python 3.12, filelock refuses a fork while another thread is in one."""


def _after_fork() -> None:
    global _starting
    _starting = threading.RLock()
    # A copy in any forked child would keep a worker from noticing that its parent has gone.
    for end in list(_parent_ends):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _SentLater:
    """Pickles a launch while the process starts, when locks and queues allow it, and keeps it.

    Python's own hand-over blocks for ever if the child dies before it has read a large dataset.
    """

    def __init__(self, launch: child.Launch) -> None:
        self.launch = launch
        self.pickled: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = bytes(ForkingPickler.dumps(self.launch))
        return bool, ()  # the child gets False in its place


@contextlib.contextmanager
def _children_allowed() -> Iterator[None]:
    """Python forbids a daemon to have children, lest they be orphaned. Ours die with it."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    daemon = config.pop("daemon", False)
    try:
        yield
    finally:
        if daemon:
            config["daemon"] = daemon


class Handle:
    def __init__(self, context: Any, worker: int, launch: child.Launch) -> None:
        self._worker = worker
        self._board = Board()
        self._lender = Lender()
        self.jobs: dict[int, Job[Any]] = {}
        """Those that were neither collected nor discarded, by ticket."""
        self._count = 0
        self._heard_from = False

        connection, far_connection = socket.socketpair()
        self._lifeline, far_lifeline = socket.socketpair()
        self._stacks, far_stacks = context.Pipe(duplex=False)
        _parent_ends.update((connection, self._lifeline, self._stacks))
        connection.setblocking(False)
        self.channel = Channel(connection)
        catches = signals.catches_sigterm()
        wiring = child.Wiring(
            worker, far_connection, far_lifeline, far_stacks, self._board, os.getpid(), catches
        )
        with far_connection, far_lifeline, far_stacks:
            try:
                self.process = self._start(context, wiring, launch)
            except BaseException:
                self.release()
                raise

    def _start(self, context: Any, wiring: child.Wiring, launch: child.Launch) -> Any:
        self._method = context.get_start_method()
        later = None if self._method == "fork" else _SentLater(launch)
        process = context.Process(target=child.main, args=(wiring, later or launch), daemon=True)
        try:
            with _starting, signals.interrupts_blocked(self._method), _children_allowed():
                process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if later is None:
                raise
            roots = {
                "dataset": launch.recipe.dataset,
                "collate_fn": launch.recipe.collate_fn,
                "worker_init_fn": launch.worker_init_fn,
            }
            raise explain_unpicklable(error, roots, self._method) from error
        if later is not None:
            self._send(later.pickled)
        return process

    def submit(self, task: Any) -> Job[Any]:
        self._count += 1
        job = Job(task, self._worker, self._count)
        try:
            pickled = dump_task(task)
        except Exception as error:
            add_note(error, "Raised while pickling a sampler's keys, to send them to a worker.")
            job.finish(error)
        else:
            self.jobs[job.ticket] = job
            self._send((job.ticket, self._lender.returned(), pickled))
        return job

    def _send(self, message: object) -> None:
        try:
            self.channel.send(message)
        except OSError:  # its death is reported to whoever waits next
            self.channel.unsent.clear()

    def flush(self, patience: float = 0) -> None:
        try:
            self.channel.flush(patience)
        except OSError:
            self.channel.unsent.clear()

    def collect(self, job: Job[Any]) -> None:
        """Turn the answer to a finished job into its outcome."""
        if not isinstance(job.outcome, Made | Exception):
            job.outcome = self.unpack(job.outcome)
        self.jobs.pop(job.ticket, None)

    def discard(self, job: Job[Any], *, call_off: bool) -> None:
        if self.jobs.pop(job.ticket, None) and call_off:
            self._board.call_off(job.ticket)
        self._throw_away(job.outcome)
        job.outcome = None

    def _throw_away(self, outcome: object) -> None:
        if type(outcome) is Parcel:
            for number in outcome.segments():
                self._lender.give_back(number)

    def receive(self) -> list[tuple[Job[Any], Any]]:
        """The jobs just answered, with their answers. Raises `EOFError` if the worker is gone."""
        answered = []
        for ticket, parcel, failure, news in self.channel.receive():
            self._heard_from = True
            if any(news):
                self._lender.hear(News(*news), self.channel.files)
            answer = failure or (parcel and Parcel(*parcel))
            if job := self.jobs.get(ticket):
                answered.append((job, answer))
            else:
                self._throw_away(answer)
        return answered

    def unpack(self, answer: Any) -> Made | Exception:
        if type(answer) is not Parcel:
            return answer.rebuild()  # type: ignore[no-any-return]
        try:
            return Made(*answer.open(self._lender))
        except Exception as error:
            add_note(error, f"Raised while unpickling a batch from worker {self._worker}.")
            return error

    def whereabouts(self) -> str:
        """What the worker is doing, with its stack."""
        self._read_stacks()
        stack = ""
        if signals.SHOW_STACK is not None and self.process.is_alive():
            os.kill(self.process.pid, signals.SHOW_STACK)
            deadline = time.monotonic() + _STACK_PATIENCE
            while time.monotonic() < deadline:
                time.sleep(0.02)
                more = self._read_stacks()
                if stack and not more:
                    break
                stack += more
        return f"Worker {self._worker} (pid {self.process.pid}) is {self._activity()}.\n{stack}"

    def obituary(self) -> str:
        self.process.join(1)
        code = self.process.exitcode
        if code is None:
            cause, advice = "it closed its connection", ""
        elif code >= 0:
            cause = f"it ended with exit code {code}"
            advice = "" if self._heard_from or self._method == "fork" else _NO_MAIN_GUARD
        else:
            name = next((known.name for known in signal.Signals if known == -code), -code)
            cause = f"it is killed by signal: {signal.strsignal(-code)} ({name})"
            advice = _OUT_OF_MEMORY if name == "SIGKILL" else ""
        tasks = [j.task for j in list(self.jobs.values()) if type(j.task) is Task and not j.done]
        held = " and ".join(name_keys(task.keys) for task in tasks)
        return (
            f"DataLoader worker (pid(s) {self.process.pid}) exited unexpectedly: {cause}. "
            f"It was {self._activity()}{f', and held the samples {held}' if held else ''}. "
            f"{advice or 'To debug a dataset, run it with num_workers=0.'}\n{self._read_stacks()}"
        ).rstrip()

    def _activity(self) -> str:
        ticket, row = self._board.place()
        if ticket == IDLE:
            return "between batches" if self._heard_from else "starting"
        job = self.jobs.get(ticket)
        if job is None or not isinstance(job.task, Task):
            return "making a batch"
        if row >= FIRST_NEGATIVE and (drawn := job.task.negatives) is not None:
            if drawn.indices.shape[1] > drawn.wanted:  # spares may have taken over
                return f"reading the negatives of the samples {name_keys(job.task.keys)}"
            index = drawn.indices.take(row - FIRST_NEGATIVE, mode="clip")
            return f"reading the negative at index {index}"
        if row == NO_ROW or row >= len(job.task.keys):
            return f"making a batch of the samples {name_keys(job.task.keys)}"
        return f"reading the sample at index {name_key(listed(job.task.keys)[row])}"

    def _read_stacks(self) -> str:
        if signals.SHOW_STACK is None or self._stacks.closed or not self._stacks.poll():
            return ""
        return os.read(self._stacks.fileno(), 1 << 16).decode(errors="replace")

    def ask_to_stop(self) -> None:
        self._board.call_off_all()
        self.channel.hang_up()

    def reap(self, patience: float) -> None:
        self.process.join(max(0, patience))
        if self.process.is_alive():
            self.process.kill()
            self.process.join(1)

    def release(self) -> None:
        self.channel.socket.close()
        self._lifeline.close()
        self._stacks.close()
        while self.channel.files:
            os.close(self.channel.files.pop())
        self._lender.close()


_OUT_OF_MEMORY = (
    "That is how the system ends a process when memory runs out: "
    "try a smaller num_workers, prefetch_factor or batch_size."
)
_NO_MAIN_GUARD = (
    "Its own error is printed above. A new worker imports your main module, "
    'so start training under `if __name__ == "__main__":`.'
)
