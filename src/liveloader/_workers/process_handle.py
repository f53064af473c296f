"""The parent's handle on one worker process."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._compat.cpython import children_allowed
from .._types import FIRST_NEGATIVE, FetchResult, Task
from .._util.messages import add_note, name_key, name_keys
from . import signals
from .base import Death, Job
from .channel import Channel
from .errors import explain_unpicklable
from .serialization import PackedBatch, dump_task
from .shared_memory import SegmentLeases
from .status import IDLE, NO_ROW, WorkerStatus
from .worker_main import WorkerEndpoints, WorkerSpec, main

_STACK_TIMEOUT = 0.5

_parent_ends: weakref.WeakSet[Any] = weakref.WeakSet()
# From Python 3.12, filelock refuses a fork while another thread is in one.
_starting = threading.RLock()


def _after_fork() -> None:
    global _starting
    _starting = threading.RLock()
    # A copy in any forked child would keep a worker from noticing that its parent has gone.
    for end in list(_parent_ends):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _DeferredSpec:
    """A `WorkerSpec` that is pickled as the process starts, as locks require, and sent later.

    Python's own hand-over blocks for ever if the child dies before it has read a large dataset.
    """

    def __init__(self, worker_spec: WorkerSpec) -> None:
        self.worker_spec = worker_spec
        self.pickled: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = bytes(ForkingPickler.dumps(self.worker_spec))
        return bool, ()  # the child gets False in its place


class ProcessHandle:
    """The parent's side of one worker, which sends the jobs and receives the replies.

    An interrupt in the middle of either may have lost some bytes, so the worker is then given up.
    """

    def __init__(
        self, context: Any, worker: int, worker_spec: WorkerSpec, spares: list[Any]
    ) -> None:
        self._method = context.get_start_method()
        spares = list(spares) if self._method == "fork" else []
        self.worker = worker
        self.is_lost = False
        self.death: Death | None = None
        self._status = WorkerStatus()
        self._leases = SegmentLeases(spares)
        self.jobs: dict[int, Job[Any]] = {}
        """The jobs that were neither collected nor discarded, by ticket."""
        self._pending: dict[int, Any] = {}
        """The tasks without a reply, by ticket. Even a discarded one may kill the worker."""
        self._count = self._last_replied = 0

        connection, child_connection = socket.socketpair()
        self._parent_link, child_link = socket.socketpair()
        self._stacks, child_stacks = context.Pipe(duplex=False)
        _parent_ends.update((connection, self._parent_link, self._stacks))
        connection.setblocking(False)
        self.channel = Channel(connection)
        catches = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        ends = child_connection, child_link, child_stacks
        endpoints = WorkerEndpoints(worker, *ends, self._status, os.getpid(), catches, spares)
        with child_connection, child_link, child_stacks:
            try:
                self.process = self._start(context, endpoints, worker_spec)
            except BaseException:
                self.release()
                raise

    def _start(self, context: Any, endpoints: WorkerEndpoints, worker_spec: WorkerSpec) -> Any:
        deferred = None if self._method == "fork" else _DeferredSpec(worker_spec)
        process = context.Process(
            target=main, args=(endpoints, deferred or worker_spec), daemon=True
        )
        try:
            with _starting, signals.interrupts_blocked(self._method), children_allowed():
                process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if deferred is None:
                raise
            roots = {
                "dataset": worker_spec.spec.dataset,
                "collate_fn": worker_spec.spec.collate_fn,
                "worker_init_fn": worker_spec.worker_init_fn,
            }
            raise explain_unpicklable(error, roots, self._method) from error
        if deferred is not None:
            self._send(deferred.pickled)
        return process

    def submit(self, task: Any) -> Job[Any]:
        self._count += 1
        job = Job(task, self.worker, self._count)
        try:
            pickled = dump_task(task)
        except Exception as error:
            add_note(error, "Raised while pickling a sampler's keys, to send them to a worker.")
            job.finish(error)
        else:
            self.jobs[job.ticket], self._pending[job.ticket] = job, task
            self._send((job.ticket, self._last_replied, self._leases.pop_released(), pickled))
        return job

    def _send(self, message: object) -> None:
        self._write(self.channel.send, message)

    def flush(self, timeout: float = 0) -> None:
        self._write(self.channel.flush, timeout)

    def _write(self, method: Callable[[Any], None], argument: object) -> None:
        try:
            if not self.is_lost:
                method(argument)
        except BaseException as error:
            if not isinstance(error, OSError) or error.errno is None:
                self.is_lost = True
                raise
            self.channel.unsent.clear()  # its death is reported to whoever waits next

    def collect(self, job: Job[Any]) -> None:
        """Turn the reply to a finished job into its outcome."""
        if not isinstance(job.outcome, FetchResult | Exception):
            try:
                job.outcome = self.unpack(job.outcome)
            except BaseException:  # its memory may have gone back to the worker already
                job.done, job.outcome, self.is_lost = False, None, True
                raise
        self.jobs.pop(job.ticket, None)

    def discard(self, job: Job[Any], *, cancel: bool) -> None:
        outcome, job.outcome = job.outcome, None
        if self.jobs.get(job.ticket) is job:  # and not one of the worker that this has replaced
            del self.jobs[job.ticket]
            if cancel:
                self._status.cancel(job.ticket)
            self._release_segments(outcome)

    def _release_segments(self, outcome: object) -> None:
        if type(outcome) is PackedBatch:
            for number in outcome.segments():
                self._leases.release(number)

    def receive(self, finish: Callable[[ProcessHandle, Job[Any], Any], None]) -> bool:
        """Pass each new reply to `finish`, and return whether any was for a wanted job."""
        finished = False
        try:
            for ticket, packed, failure, created, dropped in self.channel.receive():
                if created or dropped:
                    self._leases.apply(created, dropped, self.channel.files)
                self._last_replied = ticket
                del self._pending[ticket]
                reply = failure or (packed and PackedBatch(*packed))
                if job := self.jobs.get(ticket):
                    finish(self, job, reply)
                    finished = True
                else:
                    self._release_segments(reply)
        except EOFError:
            self.record_death()
        except OSError as error:
            self.death, self.is_lost = Death(str(error), str(error), None, None), True
        except BaseException:
            self.is_lost = True
            raise
        return finished

    def unpack(self, reply: Any) -> FetchResult | Exception:
        if type(reply) is not PackedBatch:
            return reply.rebuild()  # type: ignore[no-any-return]
        try:
            return FetchResult(*reply.open(self._leases))
        except Exception as error:
            add_note(error, f"Raised while unpickling a batch from worker {self.worker}.")
            return error

    def compiling_until(self) -> float:
        return self._status.compiling_until()

    def describe(self) -> str:
        """Describe what the worker is doing, with its stack."""
        self._read_stacks()
        stack = ""
        if signals.DUMP_STACK is not None and self.process.is_alive():
            os.kill(self.process.pid, signals.DUMP_STACK)
            deadline = time.monotonic() + _STACK_TIMEOUT
            while time.monotonic() < deadline:
                time.sleep(0.02)
                more = self._read_stacks()
                if stack and not more:
                    break
                stack += more
        return f"Worker {self.worker} (pid {self.process.pid}) is {self._activity()}.\n{stack}"

    def record_death(self) -> None:
        """Record how the worker died and what it was doing, unless it was asked to stop."""
        if self.is_lost:
            return
        self.process.join(1)
        code = self.process.exitcode
        if code is None:
            cause, advice = "it closed its connection", ""
        elif code >= 0:
            cause = f"it ended with exit code {code}"
            advice = "" if self._last_replied or self._method == "fork" else _NO_MAIN_GUARD
        else:
            name = next((known.name for known in signal.Signals if known == -code), -code)
            cause = f"it is killed by signal: {signal.strsignal(-code)} ({name})"
            advice = _OUT_OF_MEMORY if name == "SIGKILL" else ""
        tasks = [j.task for j in list(self.jobs.values()) if type(j.task) is Task and not j.done]
        held = " and ".join(name_keys(task.keys) for task in tasks if not task.is_guess)
        message = (
            f"DataLoader worker (pid(s) {self.process.pid}) exited unexpectedly: {cause}. "
            f"It was {self._activity()}{f', and held the samples {held}' if held else ''}. "
            f"{advice or 'To debug a dataset, run it with num_workers=0.'}\n{self._read_stacks()}"
        )
        ticket, row = self._status.job_and_row()
        task = self._pending.get(ticket)
        self.death = Death(message.rstrip(), cause, task, None if row == NO_ROW else row)
        self.is_lost = True

    def _activity(self) -> str:
        ticket, row = self._status.job_and_row()
        if ticket == IDLE:
            return "between batches" if self._last_replied else "starting"
        task = self._pending.get(ticket)
        if not isinstance(task, Task):
            return "making a batch"
        if row >= FIRST_NEGATIVE:
            return f"reading the negative at index {row - FIRST_NEGATIVE}"
        if row == NO_ROW:
            return f"making a batch of the samples {name_keys(task.keys)}"
        return f"reading the sample at index {name_key(task.key_at(row))}"

    def _read_stacks(self) -> str:
        if signals.DUMP_STACK is None or self._stacks.closed or not self._stacks.poll():
            return ""
        return os.read(self._stacks.fileno(), 1 << 16).decode(errors="replace")

    def ask_to_stop(self) -> None:
        self.is_lost = True
        self._status.cancel_all()
        self.channel.shutdown()

    def reap(self, timeout: float) -> None:
        self.process.join(max(0, timeout))
        if self.process.is_alive():
            self.process.kill()
            self.process.join(1)

    def release(self) -> list[Any]:
        """Close the connections, and return the segments that a later worker could use."""
        self.channel.socket.close()
        self._parent_link.close()
        self._stacks.close()
        while self.channel.files:
            os.close(self.channel.files.pop())
        return self._leases.close()


_OUT_OF_MEMORY = (
    "That is how the system ends a process when memory runs out: "
    "try a smaller num_workers, prefetch_factor or batch_size."
)
_NO_MAIN_GUARD = (
    "Its own error is printed above. A new worker imports your main module, "
    'so start training under `if __name__ == "__main__":`.'
)
