"""Working through many files on a few threads, and showing how far that has come."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from .decoding import Types
from .entries import Entry
from .file import File
from .index_store import Busy, IndexStore
from .memory import trim_heap

_MAX_THREADS = 8
_QUIET_SECONDS = 2.0
_LOG_SECONDS = 15.0
_TICK_SECONDS = 0.2
_Result = TypeVar("_Result")


class _Stopped(BaseException):
    """Ends a thread's work, after an error or a keyboard interrupt elsewhere."""


class IndexingProgress:
    """A line on stderr once the work has taken a while: redrawn on a terminal, else repeated."""

    def __init__(self, files: int) -> None:
        self._files, self.done, self._rows, self.stopped = files, 0, 0, False
        self._due, self._shown = time.monotonic() + _QUIET_SECONDS, False
        self._redraws = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())

    def advance(self, rows: int) -> None:
        if self.stopped:
            raise _Stopped
        self._rows += rows

    def tick(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + (_TICK_SECONDS if self._redraws else _LOG_SECONDS)
            self._show("" if self._redraws else "\n")

    def __enter__(self) -> IndexingProgress:
        return self

    def __exit__(self, *error: object) -> None:
        if self._shown:
            self._show("\n")

    def _show(self, end: str) -> None:
        self._shown = True
        line = (
            f"liveloader: indexed {self.done:,} of {self._files:,} files, {self._rows:,} rows read"
        )
        print("\r" * self._redraws + line, end=end, file=sys.stderr, flush=True)


def entries_of(
    files: Sequence[File], targets: Mapping[int, Types | None], cache: IndexStore
) -> dict[int, Entry]:
    """Of the files whose numbers are in `targets`."""
    found = {number: cache.find(files[number], targets[number]) for number in targets}
    missing = [number for number, entry in found.items() if entry is None]

    def make(number: int, progress: IndexingProgress, blocking: bool) -> Entry:
        entry = cache.make(files[number], targets[number], progress.advance, wait=blocking)
        if pyarrow := sys.modules.get("pyarrow"):  # its allocator keeps memory for each thread
            with contextlib.suppress(AttributeError):  # another thread is still importing it
                pyarrow.default_memory_pool().release_unused()
        return entry

    made = dict(in_threads(make, missing, far=any(file.is_remote for file in files)))
    if made:
        trim_heap()
    return {number: entry or made[number] for number, entry in found.items()}


def in_threads(
    work: Callable[[int, IndexingProgress, bool], _Result], numbers: Sequence[int], *, far: bool
) -> Iterator[tuple[int, _Result]]:
    """What another process is busy with comes last, so that ranks share the work out."""
    with IndexingProgress(len(numbers)) as progress:
        pool = ThreadPoolExecutor(_MAX_THREADS if far else min(_MAX_THREADS, os.cpu_count() or 1))
        try:
            for blocking in (False, True):
                futures = {
                    number: pool.submit(work, number, progress, blocking) for number in numbers
                }
                numbers = []
                for number, future in futures.items():
                    while not wait([future], _TICK_SECONDS).done:
                        progress.tick()
                    if isinstance(future.exception(), Busy):
                        numbers.append(number)
                        continue
                    yield number, future.result()
                    progress.done += 1
                    progress.tick()
        finally:
            progress.stopped = True
            pool.shutdown(cancel_futures=True)
