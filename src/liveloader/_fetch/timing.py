"""The fetcher's wrapper that times the steps of an occasional batch, for `report()`."""

from __future__ import annotations

import time
from typing import Any

from .._types import Fetcher, FetchResult
from .._util.stopwatch import LOADING_KERNELS, READING, Stopwatch, running

_CALL_SECONDS, _BATCH_SECONDS = 2e-6, 100e-6
"""The cost of timing one call, and of sending one batch's times. Both are rounded up."""
_MAX_SHARE = 0.003
_FIRST_TYPICAL, _EARLY_WEIGHT = 4, 0.001


class TimedFetcher:
    """A fetcher that times as many of another's batches as it can in a tiny share of the time.

    The first pays for imports and for learning the pipeline, and is never timed. The second is
    still slow to collate, so it counts only if the epoch ends before a typical one.
    """

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._batches = self._last_timed = 0
        self._due = 0.0

    def __call__(self, task: Any) -> FetchResult:
        self._batches += 1
        is_early = self._batches < _FIRST_TYPICAL
        if self._batches != 2 if is_early else time.perf_counter() < self._due:
            return self._fetcher(task)
        outer, stopwatch = running.stopwatch, Stopwatch()
        try:
            running.stopwatch = stopwatch
            result = stopwatch.run(READING, self._fetcher, task)
            running.stopwatch = outer  # not in `finally`, where Ctrl-C would leave it running
        except BaseException:
            running.stopwatch = outer
            raise
        if not result.size:
            return result
        weight = _EARLY_WEIGHT
        if not is_early:
            cost = _BATCH_SECONDS + _CALL_SECONDS * stopwatch.calls
            self._due = time.perf_counter() + cost / _MAX_SHARE
            weight, self._last_timed = self._batches - self._last_timed, self._batches
        stopwatch.seconds.pop(LOADING_KERNELS, None)
        return result._replace(step_seconds=dict(stopwatch.seconds), timing_weight=weight)
