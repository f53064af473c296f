"""Indexing many files on a thread pool, with a progress line."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from .._types import T
from .addresses import trim_heap
from .decoding import Types
from .entries import Entry
from .file import File
from .index_store import IndexStore
from .staging import Busy

_MAX_THREADS, _CORES = 8, os.cpu_count() or 1
_QUIET_SECONDS = 2.0
_LOG_SECONDS = 15.0
_TICK_SECONDS = 0.2


class _Stopped(BaseException):
    """Raised in an indexing thread to stop it after an error or interrupt elsewhere."""


class IndexingProgress:
    """A progress line on stderr for slow indexing: redrawn on a terminal, otherwise repeated."""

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
    """Load or build the cache entry of each file whose number is a key of `targets`."""
    found = {number: cache.find(files[number], targets[number]) for number in targets}
    missing = [number for number, entry in found.items() if entry is None]

    def make(number: int, progress: IndexingProgress, blocking: bool) -> Entry:
        entry = cache.make(files[number], targets[number], progress.advance, wait=blocking)
        if pyarrow := sys.modules.get("pyarrow"):  # its allocator keeps memory for each thread
            with contextlib.suppress(AttributeError):  # another thread is still importing it
                pyarrow.default_memory_pool().release_unused()
        return entry

    made = dict(in_threads(make, missing, remote=any(file.is_remote for file in files)))
    if made:
        trim_heap()
    return {number: entry or made[number] for number, entry in found.items()}


def in_threads(
    work: Callable[[int, IndexingProgress, bool], T], numbers: Sequence[int], *, remote: bool
) -> Iterator[tuple[int, T]]:
    """Run `work` for each file on threads. Locked files come last, so ranks share the work."""
    with IndexingProgress(len(numbers)) as progress:
        pool = ThreadPoolExecutor(min(_MAX_THREADS, _MAX_THREADS if remote else _CORES))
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
