"""A file as it was when it was found, and noticing that it no longer is."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._types import Integers
from .._util.rng import on_main_thread

_ALWAYS_CHECKED = 8
_PAUSE = 30
"""After checking many files, go on for this many times as long before checking again."""
_QUICK_CHECK, _HICCUP, _THREAD_HICCUP = 5e-3, 1e-4, 2e-3
"""In seconds. A read that comes a hiccup later than usual left time to rewrite a file.

Worker threads take turns at the GIL, so their reads come far less evenly.
"""


class File(NamedTuple):
    path: str
    """Absolute, or a URL."""
    size: int
    version: str
    """Its time of modification, or what a server gives in place of that."""
    touched: int = 0
    """Its ctime, which also shows a change whose time of modification was set back."""
    is_remote: bool = False

    @classmethod
    def local(cls, path: str) -> File:
        status = os.stat(path)
        return cls(path, status.st_size, str(status.st_mtime_ns), status.st_ctime_ns)

    @property
    def name(self) -> str:
        """The last part of its path."""
        if self.is_remote:
            return self.path.partition("::")[0].partition("?")[0].rpartition("/")[2]
        return os.path.basename(self.path)

    def check(self) -> None:
        """A remote file is read from its copy, so a change to it does no harm."""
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
    """Checks the files that are about to be read, in a small share of the time."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._due = self._cost = self._last = self._usual = 0.0

    def __reduce__(self) -> tuple[type[FileChangeCheck], tuple[Sequence[File]]]:
        return FileChangeCheck, (self._files,)  # another machine has another clock

    def check(self, rows: Integers, files_of: Callable[[Integers], Integers]) -> None:
        few, now = min(len(rows), len(self._files)) <= _ALWAYS_CHECKED, time.perf_counter()
        interval, self._last = now - self._last, now
        hiccup = _HICCUP if on_main_thread() else _THREAD_HICCUP
        is_late = interval > self._usual + hiccup and self._cost < _QUICK_CHECK
        self._usual = min(interval, 1.05 * self._usual + 1e-6)
        if few or is_late or now >= self._due:
            for number in set(files_of(rows).tolist()):
                self._files[number].check()
            if not few:
                self._last = time.perf_counter()
                self._cost = min(self._last - now, 2 * self._cost + _QUICK_CHECK / 2)
                self._due = now + _PAUSE * self._cost

    def forget(self) -> None:
        self._due = 0.0
