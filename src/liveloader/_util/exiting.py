"""Waiting at exit for daemon threads that are still computing.

Once Python finalizes, it ends any other thread that asks for the GIL. If that thread is inside
torch or Arrow, the process aborts, and a run that succeeded has the exit code of a crash.
"""

import functools
import os
import threading
import time
import weakref
from multiprocessing.util import Finalize

_LONGEST_WAIT, _INTERVAL, _IDLE_CPU_SECONDS = 60.0, 0.25, 0.002
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def start_and_join_at_exit(thread: threading.Thread) -> None:
    """Start a daemon thread that exit waits for, unless it is stalled, as on a dead server."""
    _register(os.getpid())
    _threads.add(thread)
    thread.start()


@functools.cache
def _register(pid: int) -> None:
    Finalize(None, _join_while_computing, exitpriority=-1)  # after those that stop the threads


def _join_while_computing() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        running = [each for each in threading.enumerate() if each in _threads and each.is_alive()]
        if not running:
            return
        # The whole process's CPU time, since a thread may be waiting for Arrow's own threads.
        used = time.process_time()
        running[0].join(_INTERVAL)
        if running[0].is_alive() and time.process_time() - used < _IDLE_CPU_SECONDS:
            return
