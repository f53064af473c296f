"""The probe that measures throughput: as given, with other worker counts, and on liveloader."""

from __future__ import annotations

import contextlib
import itertools
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .._cloning.copying import clone
from .._cloning.upgrading import upgrade
from .._deferred.events import FAMILIES
from .._loader.control import LoaderControl
from .._loader.loader import DataLoader
from .._util.values import as_numbers, leaves
from .results import Rate
from .target import Target, within

_SECONDS = 0.5
_MAX_WORKERS, _SIZES_SEEN = 16, 100


def measure(target: Target) -> Iterator[Rate]:
    loader, given = target.local_copy(), target.loader.num_workers if target.is_torch else None
    size = _mean_size(loader) if target.is_torch else None
    if target.is_liveloader:
        _load_kernels(loader)
    if not (as_given := _rate(loader, given, size)).samples_per_second:
        raise ValueError("the loader yields no batch")
    yield as_given._replace(is_as_given=True)
    if given is None:
        return
    # More workers would give a stream's samples more often, unless it is written for them.
    counts = [given] if target.is_stream else sorted({given, *_worth_trying()})
    trials: list[tuple[Callable[..., Any], int]] = [
        (clone, count) for count in counts if count != given
    ]
    trials += [] if target.is_liveloader else [(upgrade, count) for count in counts]
    for make, count in trials:
        if make is upgrade and count == counts[0]:
            _load_kernels(loader)
        with contextlib.suppress(Exception):  # it may refuse a copy, or need its workers
            yield _rate(make(loader, num_workers=count), count, size)


def _load_kernels(loader: Any) -> None:
    """Load or compile the kernels that a loader's images call for, as a long run does once."""
    make: Callable[..., Any] = clone if isinstance(loader, DataLoader) else upgrade
    with contextlib.suppress(Exception):  # measuring will meet the same
        for _ in FAMILIES:  # some are asked for only once another is there
            trial = make(loader, cache=None)
            if trial.report().path == "fused":
                return
            deque(within(trial, _SECONDS / 5), maxlen=0)
            trial.close()
            if not LoaderControl(trial).load_kernels():
                return


def _worth_trying() -> set[int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = min(cores or 1, _MAX_WORKERS)
    return {0, most} | {count for count in (most // 4, most // 2) if count > 1}


def _rate(loader: Any, workers: int | None, size: float | None) -> Rate:
    if not isinstance(loader, DataLoader):
        return Rate(workers, _samples_per_second(loader, workers or 1, size), None)
    LoaderControl(loader).load_kernels()  # that wait comes once in a run
    return Rate(workers, _samples_per_second(loader, workers or 1, size), loader.report().path)


def _samples_per_second(loader: Any, streams: int, size: float | None) -> float:
    """Measure throughput over whole epochs if they are short, else after the workers' warm-up."""
    samples, began = 0.0, time.perf_counter()
    while True:
        warm, before = None, samples
        for number, batch in enumerate(loader, start=1):
            samples += size or _size_of(batch)
            if number % streams:
                continue
            now = time.perf_counter()
            if warm is None:
                warm = now, samples
            elif now - warm[0] > _SECONDS:
                return (samples - warm[1]) / (now - warm[0])
        if (taken := time.perf_counter() - began) > _SECONDS or samples == before:
            return samples / taken


def _mean_size(loader: Any) -> float | None:
    """Return the mean batch size by the sampler, since a batch's shape may count tokens."""
    if loader.batch_sampler is None:
        return None
    sizes = [len(keys) for keys in itertools.islice(loader.batch_sampler, _SIZES_SEEN)]
    return statistics.fmean(sizes) if sizes else None


def _size_of(batch: Any) -> int:
    for _, leaf in leaves(batch):
        if shape := getattr(leaf, "shape", ()):
            return int(shape[0])
        if as_numbers(leaf) is not None:
            break
    return len(batch) if isinstance(batch, list) and batch else 1
