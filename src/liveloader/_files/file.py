"""A source file's size and version when it was found, and checks that it has not changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from .._types import Integers
from .._util.rng import on_main_thread

_ALWAYS_CHECKED = 8
_PAUSE = 30
"""The ratio of the time between checks of many files to the time that one check takes."""
_QUICK_CHECK, _JITTER, _THREAD_JITTER = 5e-3, 1e-4, 2e-3
"""Thresholds in seconds. A read that is late by the jitter left time to rewrite a file.

Worker threads take turns at the GIL, so their reads come far less evenly.
"""
_ROW_GAP, _LEAST_SHARED, _MOST_SHARED = 25e-6, 0.01, 1.0
"""Seconds. Single rows less than the gap apart share one check of a file, for about this long."""


class File(NamedTuple):
    path: str
    """The absolute path or the URL."""
    size: int
    version: str
    """The modification time, or a server's equivalent such as an ETag."""
    ctime: int = 0
    """The ctime, which also reveals a change whose modification time was set back."""
    is_remote: bool = False

    @classmethod
    def local(cls, path: str) -> File:
        status = os.stat(path)
        return cls(path, status.st_size, str(status.st_mtime_ns), status.st_ctime_ns)

    @property
    def name(self) -> str:
        """The last component of the path or URL."""
        if self.is_remote:
            return self.path.partition("::")[0].partition("?")[0].rpartition("/")[2]
        return os.path.basename(self.path)

    def check(self) -> None:
        """Raise if a local file has changed. A remote file is read from its copy, so is safe."""
        if self.is_remote:
            return
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            raise self.changed("was removed") from None
        if status.st_size != self.size or str(status.st_mtime_ns) != self.version:
            raise self.changed()

    def changed(self, how: str = "has changed") -> RuntimeError:
        return RuntimeError(
            f"{self.path} {how} since it was indexed, so its rows may no longer be where they "
            "were. Make a new FileDataset, which indexes only what has changed."
        )


class FileChangeCheck:
    """A rate-limited check that the files about to be read have not changed."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._due = self._cost = self._last = self._usual = 0.0
        # Any interrupt makes a short gap, after which many files would all be checked again.
        self._row_gap = _ROW_GAP if len(files) <= _ALWAYS_CHECKED else _JITTER
        self._checked: set[int] = set()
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
            for number in set(files_of(rows).tolist()):
                self._files[number].check()
            if not few:
                self._last = perf_counter()
                self._cost = min(self._last - now, 2 * self._cost + _QUICK_CHECK / 2)
                self._due = now + _PAUSE * self._cost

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


Watch = FileChangeCheck  # the name in earlier pickles of a FileDataset
