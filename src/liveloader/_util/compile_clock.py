"""When this process compiled kernels, which neither the wait for data nor a timeout counts."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias

from .compile_notice import give_notice

Span: TypeAlias = tuple[float, float]
"""A start and an end by `time.perf_counter`, which all processes of a machine share."""
_NOTICE_AFTER = 2.0
"""The seconds of compiling, in all, after which the user is told why nothing happens."""


class CompileClock:
    """A context manager for the time of compiling. It may be nested, and entered by any thread."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.spans: tuple[Span, ...] = ()
        """Each stretch of compiling. One that is still going on ends at infinity."""
        self.busy_until = -math.inf
        """The end of the latest span."""
        self.watcher: Callable[[float], object] | None = None
        """A function that is given each new `busy_until`, to tell another process."""
        self._lock, self._depth = threading.Lock(), 0
        self._timer: threading.Timer | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            if self._depth > 1:
                return
            left = _NOTICE_AFTER - sum(end - start for start, end in self.spans)
            self._set_spans(*self.spans, (time.perf_counter(), math.inf))
            # From another thread, since one call of the compiler may take many seconds.
            timer = threading.Timer(max(left, 0), give_notice)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # no thread can be started
                timer.start()
                self._timer = timer

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._depth = max(self._depth - 1, 0)
            if self._depth or self.busy_until != math.inf:
                return
            self._set_spans(*self.spans[:-1], (self.spans[-1][0], time.perf_counter()))
            timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()
            timer.join()  # workers may be forked next

    def _set_spans(self, *spans: Span) -> None:
        self.spans, self.busy_until = spans, spans[-1][1]
        if self.watcher is not None:
            self.watcher(self.busy_until)


compiling = CompileClock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=compiling.reset)


def seconds_within(spans: Iterable[Span], start: float, end: float) -> float:
    """Return how much of the time from `start` to `end` lies in any of the spans."""
    total = 0.0
    for first, last in sorted(spans):
        if (first := max(first, start)) < (last := min(last, end)):
            total += last - first
            start = last
    return total


def left_after_compiling(timeout: float, busy_until: float) -> float:
    """Return the seconds left of a timeout that starts anew when compiling ends."""
    return timeout - max(time.perf_counter() - busy_until, 0)
