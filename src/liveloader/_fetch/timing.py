"""The fetcher's wrapper that times the steps of an occasional batch, for `report()`."""

from __future__ import annotations

import time
from typing import Any

from .._types import Fetcher, FetchResult
from .._util.stopwatch import LOADING_KERNELS, READING, Stopwatch, running

_CALL_SECONDS, _BATCH_SECONDS = 4e-6, 50e-6
"""The cost of timing one call, and of sending one batch's times. Both are rounded up."""
_MAX_SHARE = 0.003


class TimedFetcher:
    """A fetcher that times as many of another's batches as it can in a tiny share of the time.

    The first is left out, since it pays for imports and for learning the pipeline.
    """

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._due: float | None = None

    def __call__(self, task: Any) -> FetchResult:
        if self._due is None or time.perf_counter() < self._due:
            self._due = self._due or 0.0
            return self._fetcher(task)
        outer, stopwatch = running.stopwatch, Stopwatch()
        try:
            running.stopwatch = stopwatch
            result = stopwatch.run(READING, self._fetcher, task)
        finally:
            running.stopwatch = outer
        if not result.size:
            return result
        cost = _BATCH_SECONDS + _CALL_SECONDS * stopwatch.calls
        self._due = time.perf_counter() + cost / _MAX_SHARE
        stopwatch.seconds.pop(LOADING_KERNELS, None)
        return result._replace(step_seconds=dict(stopwatch.seconds))
