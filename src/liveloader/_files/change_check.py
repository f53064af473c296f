"""Checking that the files about to be read have not changed, at a limited cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter

from .._types import Integers
from .._util.rng import on_main_thread
from .file import File, FileChanged

_ALWAYS_CHECKED = 8
_PAUSE = 30
"""The ratio of the time between checks of many files to the time that one check takes."""
_QUICK_CHECK, _JITTER, _THREAD_JITTER = 5e-3, 1e-4, 2e-3
"""Thresholds in seconds. A read that is late by the jitter left time to rewrite a file.

Worker threads take turns at the GIL, so their reads come far less evenly.
"""
_ROW_GAP, _LEAST_SHARED, _MOST_SHARED = 25e-6, 0.01, 1.0
"""Seconds. Single rows less than the gap apart share one check of a file, for about this long."""


def is_unchanged(file: File) -> bool:
    try:
        file.check()
    except FileChanged:
        return False
    return True


class FileChangeCheck:
    """A rate-limited check that the files about to be read have not changed."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._due = self._cost = self._last = self._usual = 0.0
        # Any interrupt makes a short gap, after which many files would all be checked again.
        self._row_gap = _ROW_GAP if len(files) <= _ALWAYS_CHECKED else _JITTER
        self._checked: set[int] = set()
        self._has_skipped, self._next, self._scan_due = False, -1, 0.0
        self._changed: frozenset[int] = frozenset()
        self._row_began = self._shared_since = self._shared_until = 0.0

    def __reduce__(self) -> tuple[type[FileChangeCheck], tuple[Sequence[File]]]:
        return FileChangeCheck, (self._files,)  # another machine has another clock

    def check(self, rows: Integers, files_of: Callable[[Integers], Integers]) -> None:
        few, now = min(len(rows), len(self._files)) <= _ALWAYS_CHECKED, perf_counter()
        interval, self._last = now - self._last, now
        jitter = _JITTER if on_main_thread() else _THREAD_JITTER
        is_late = interval > self._usual + jitter and self._cost < _QUICK_CHECK
        self._usual = min(interval, 1.05 * self._usual + 1e-6)
        if few or is_late or now >= self._due:
            for number in (numbers := set(files_of(rows).tolist())):
                self._files[number].check()
            if not few:
                self._last = perf_counter()
                self._cost = min(self._last - now, 2 * self._cost + _QUICK_CHECK / 2)
                self._due = now + _PAUSE * self._cost
                if self._has_skipped and now >= self._scan_due:
                    self._scan(numbers)
            return
        self._has_skipped = True
        if self._changed:
            for number in self._changed.intersection(files_of(rows).tolist()):
                self._files[number].check()

    def _scan(self, checked: set[int]) -> None:
        """Check as many other files, in turn, since no checked batch may ever read them."""
        total = len(self._files)
        first = min(checked) if self._next < 0 else self._next
        self._next, self._has_skipped = first + min(len(checked), total - len(checked)), False
        numbers = (number % total for number in range(first, self._next))
        self._changed |= {number for number in numbers if not is_unchanged(self._files[number])}
        began, self._last = self._last, perf_counter()
        self._due = self._scan_due = self._due + _PAUSE * min(self._last - began, 2 * self._cost)

    def check_file(self, number: int) -> None:
        """Check the file of a single row, which takes less time to read than a check does."""
        now = perf_counter()
        if now - self._row_began > self._row_gap or now > self._shared_until:
            self._checked, self._shared_since = set(), now
            self._shared_until = now + _LEAST_SHARED
        if number not in self._checked:
            self._files[number].check()
            self._checked.add(number)
            began, now = now, perf_counter()
            longer = self._shared_until + _PAUSE * (now - began)
            self._shared_until = min(longer, self._shared_since + _MOST_SHARED)
        self._row_began = now

    def forget(self) -> None:
        self._due = 0.0
