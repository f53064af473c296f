"""Timing the steps of the batch that the current thread is making, if that batch is timed."""

from __future__ import annotations

import functools
import inspect
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ParamSpec

from .._types import Step, T
from .messages import name_callable

P = ParamSpec("P")

READING = Step("reading samples")
"""All of a batch that is no other step: as a rule, the dataset's own code."""
OPENING, DECODING, RESIZING = Step("opening files"), Step("decoding"), Step("resizing")
STOCK_STEPS, CACHING = Step("compiled steps"), Step("using the cache")
LOADING_KERNELS = Step("loading kernels")


class Stopwatch:
    """The seconds of each step of one batch, without those of the steps that it calls."""

    def __init__(self) -> None:
        self.seconds: defaultdict[Step, float] = defaultdict(float)
        self.calls = 0
        self._inner = 0.0
        self._steps: dict[int, tuple[Step, object]] = {}
        """By `id`, beside the callable, whose `id` can then be no other's."""

    def run(self, step: Step | None, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call a function, and add its time to `step`, or else to the step that the function is."""
        entered = time.perf_counter()
        if step is None:
            if id(function) not in self._steps:
                self._steps[id(function)] = step_of(function), function
            step = self._steps[id(function)][0]
        outer, self._inner = self._inner, 0.0
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            self.seconds[step] += time.perf_counter() - started - self._inner
            self.calls += 1
            self._inner = outer + time.perf_counter() - entered


class _Running(threading.local):
    stopwatch: Stopwatch | None = None


running = _Running()
"""The thread's `stopwatch`, which is None unless it is making a batch that is timed."""


def call_step(function: Callable[[Any], T], value: Any) -> T:
    """Return `function(value)`, timed as a step of its own if the batch is timed."""
    stopwatch = running.stopwatch
    return function(value) if stopwatch is None else stopwatch.run(None, function, value)


def as_step(function: Callable[..., T]) -> Callable[..., T]:
    """Return a function that is to several arguments what `call_step` is to one."""

    def call(*values: Any) -> T:
        stopwatch = running.stopwatch
        return function(*values) if stopwatch is None else stopwatch.run(None, function, *values)

    return call


def timed(step: Step) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator for a function whose time counts as `step`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if (stopwatch := running.stopwatch) is None:
                return function(*args, **kwargs)
            return stopwatch.run(step, function, *args, **kwargs)

        return call

    return decorate


def step_of(function: Any) -> Step:
    """Return a callable's name, and the place of its code unless that is not Python."""
    kind = type(function)
    if issubclass(kind, functools.partial):
        return step_of(function.func)
    if "__wrapped__" in getattr(function, "__dict__", ()):
        return step_of(function.__wrapped__)
    if kind.__name__ == "Lambda" and "lambd" in getattr(function, "__dict__", ()):
        return step_of(function.lambd)
    body = function
    if not inspect.isroutine(function):
        body = getattr(kind, "forward", None) or inspect.getattr_static(kind, "__call__", None)
    code = getattr(inspect.unwrap(body) if inspect.isfunction(body) else body, "__code__", None)
    return Step(
        name_callable(function), f"{code.co_filename}:{code.co_firstlineno}" if code else ""
    )
