"""The probe that times each step of making a sample, as the user wrote it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .._transforms.identify import contents
from .._util.messages import name_callable
from .._util.values import as_numbers
from .results import Finding, StepTime
from .target import Target, within

_SECONDS = 0.4
_MAX_SAMPLES = 2000
TRANSFORM_NAMES = ("transform", "transforms", "target_transform", "joint")


class _StepTimer:
    """A timer of each step's own time, which excludes the steps nested within it."""

    def __init__(self) -> None:
        self.seconds: dict[tuple[int, str], float] = {}
        self.remedies: dict[str, str] = {}
        self._inner = 0.0

    def run(self, step: object, name: str, call: Callable[[], Any]) -> Any:
        key, outer, self._inner = (id(step), name), self._inner, 0.0
        self.seconds.setdefault(key, 0.0)
        started = time.perf_counter()
        try:
            return call()
        finally:
            taken = time.perf_counter() - started
            self.seconds[key] += taken - self._inner
            self._inner = outer + taken

    def check_input(self, step: Any, given: Any) -> None:
        """Record a Normalize that expects values from 0 to 1, but is given others."""
        started, numbers = time.perf_counter(), as_numbers(given)
        statistics = np.append(np.ravel(step.mean), np.ravel(step.std))
        if numbers is not None and ((statistics > 0) & (statistics < 1)).all():
            span = f"Normalize is given values from {numbers.min():.3g} to {numbers.max():.3g}"
            if numbers.min() < -0.4:
                self.remedies.setdefault("They are normalised already. Keep one Normalize.", span)
            elif numbers.max() > 32:
                self.remedies.setdefault("Divide them by 255 first, as ToTensor does bytes.", span)
        self._inner += time.perf_counter() - started


class _Timed:
    def __init__(self, step: Any, timer: _StepTimer) -> None:
        self._step, self._timer, self._name = step, timer, name_callable(step)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if self._name == "Normalize":
            with contextlib.suppress(Exception):  # it may be any library's
                self._timer.check_input(self._step, arguments[0])
        return self._timer.run(self._step, self._name, lambda: self._step(*arguments, **named))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)


def time_steps(target: Target) -> Iterator[StepTime | Finding]:
    if not target.is_torch:
        return
    timer, dataset = _StepTimer(), target.dataset
    _instrument_steps(target, timer)
    samples, count = deque[Any](maxlen=target.loader.batch_size or 32), 0
    for read in within(_reads(target), _SECONDS, at_least=2):
        with contextlib.suppress(Exception):  # `scan` reports unreadable samples
            samples.append(timer.run(dataset, f"reading from {type(dataset).__name__}", read))
            count += 1
    if not count:
        return
    for (_, step), seconds in timer.seconds.items():
        yield StepTime(step, seconds / count)
    with contextlib.suppress(Exception):  # it may need the sampler's own groups
        collate, is_batched = target.loader.collate_fn, target.loader.batch_sampler is not None
        batches = [list(samples)] if is_batched else samples
        least = min(timeit.repeat(lambda: list(map(collate, batches)), number=1, repeat=3))
        yield StepTime(name_callable(collate), least / len(samples))
    for remedy, span in timer.remedies.items():
        yield Finding("bad-values", f"{span}, but its mean and std are for 0 to 1.", remedy)


def _reads(target: Target) -> Iterable[Callable[[], Any]]:
    if target.is_stream:
        stream = itertools.chain.from_iterable([target.dataset])  # it may raise as it begins
        return itertools.repeat(stream.__next__, _MAX_SAMPLES)
    read = target.dataset.__getitem__
    return (functools.partial(read, key) for key in target.some_keys(_MAX_SAMPLES))


def _instrument_steps(target: Target, timer: _StepTimer) -> None:
    def is_compose(value: Any) -> bool:
        return contents(value) is not None and "transforms" in vars(value)

    def timed(step: Any) -> Any:
        return step if is_compose(step) or not callable(step) else _Timed(step, timer)

    for holder in list(target.objects()):
        held = getattr(holder, "__dict__", {})
        if not isinstance(held, dict):
            continue
        if is_compose(holder):
            held["transforms"] = list(map(timed, held["transforms"]))
        elif hasattr(type(holder), "__getitem__") or holder is target.dataset:
            held.update({name: timed(held[name]) for name in TRANSFORM_NAMES if name in held})
