"""Running a call on a thread of its own, which gets no Ctrl-C and cannot stall Python's exit."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

from .._types import T
from .._util.exiting import start_and_join_at_exit


def in_daemon(call: Callable[[], T], name: str) -> Future[T]:
    """Start `call`. An executor's threads would keep the process until a stalled request ends."""
    future = Future[T]()

    def run(future: Future[T]) -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # the traceback holds this frame

    start_and_join_at_exit(threading.Thread(target=run, args=(future,), name=name, daemon=True))
    return future
