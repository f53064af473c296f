"""How fast the loader is, with other worker counts, and on our engine."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from .._cloning import clone, upgrade
from .._loader import DataLoader
from .results import Rate
from .subject import Subject
from .values import as_numbers, leaves

_SECONDS = 0.5
_MAX_WORKERS = 16


def measure(subject: Subject) -> Iterator[Rate]:
    loader, given = subject.twin(), subject.loader.num_workers if subject.is_torchs else None
    yield _rate(loader, given, is_as_given=True)
    if given is None:
        return
    # More workers would give a stream's samples more often, unless it is written for them.
    counts = [given] if subject.is_stream else sorted({given, *_worth_trying()})
    trials: list[tuple[Callable[..., Any], int]] = [
        (clone, count) for count in counts if count != given
    ]
    trials += [] if subject.is_ours else [(upgrade, count) for count in counts]
    for make, count in trials:
        with contextlib.suppress(Exception):  # it may refuse a copy, or need its workers
            yield _rate(make(loader, num_workers=count), count)


def _worth_trying() -> set[int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = min(cores or 1, _MAX_WORKERS)
    return {0, most} | {count for count in (most // 4, most // 2) if count > 1}


def _rate(loader: Any, workers: int | None, *, is_as_given: bool = False) -> Rate:
    """Over whole epochs if they are short, and otherwise from when all workers have delivered."""
    if isinstance(loader, DataLoader):  # that wait comes once in a run, so it is no part of a rate
        loader._runtime.load_kernels(loader)
    lanes, samples, began = max(1, workers or 0), 0, time.perf_counter()
    while True:
        warm, before = None, samples
        for number, batch in enumerate(loader, start=1):
            samples += _size_of(batch)
            if number % lanes:
                continue
            now = time.perf_counter()
            if warm is None:
                warm = now, samples
            elif now - warm[0] > _SECONDS:
                return _described(
                    loader, workers, (samples - warm[1]) / (now - warm[0]), is_as_given
                )
        if (taken := time.perf_counter() - began) > _SECONDS or samples == before:
            return _described(loader, workers, samples / taken, is_as_given)


def _described(loader: Any, workers: int | None, rate: float, is_as_given: bool) -> Rate:
    path = loader.report().path if isinstance(loader, DataLoader) else None
    return Rate(workers, rate, path, is_as_given)


def _size_of(batch: Any) -> int:
    for _, leaf in leaves(batch):
        if shape := getattr(leaf, "shape", ()):
            return int(shape[0])
        if as_numbers(leaf) is not None:
            break
    return len(batch) if isinstance(batch, list) and batch else 1
