"""Indexing many files on a thread pool, with a progress line."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from .._types import T
from .addresses import trim_heap
from .decoding import Types
from .entries import Entry
from .file import File
from .group_store import GroupStore, Wanted
from .grouping import groups_of, has_room_for_copies
from .groups import EntryGroup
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
    store, groups = GroupStore(cache), _groups(files, targets, cache)
    found: dict[int, Entry] = {}
    missing: dict[int, int] = {}  # how many entries a group or a file lacks, by its first file
    for first, group in groups.items():
        stored, lacking = store.find(group.path, group.wanted)
        if lacking:
            missing[first] = len(lacking)
        else:
            found |= group.entries_in(stored)
    for number in set(targets).difference(*(group.numbers for group in groups.values())):
        if entry := cache.find(files[number], targets[number]):
            found[number] = entry
        else:
            missing[number] = 1
    to_copy = [files[n] for first in missing.keys() & groups for n in groups[first].numbers]
    copies = bool(to_copy) and has_room_for_copies(to_copy, cache.folder)

    def make(first: int, progress: IndexingProgress, wait: bool) -> dict[int, Entry]:
        if group := groups.get(first):
            stored = store.make(
                group.path, group.wanted, progress.advance, copies=copies, wait=wait
            )
            made = group.entries_in(stored)
        else:
            made = {first: cache.make(files[first], targets[first], progress.advance, wait=wait)}
        if pyarrow := sys.modules.get("pyarrow"):  # its allocator keeps memory for each thread
            with contextlib.suppress(AttributeError):  # another thread is still importing it
                pyarrow.default_memory_pool().release_unused()
        return made

    remote = any(file.is_remote for file in files)
    for _, made in in_threads(make, sorted(missing), remote=remote, counts=missing):
        found |= made
    if missing:
        trim_heap()
    return {number: found[number] for number in targets}


class _WantedGroup(NamedTuple):
    path: str
    numbers: list[int]
    wanted: dict[str, Wanted]

    def entries_in(self, stored: EntryGroup) -> dict[int, Entry]:
        named = zip(self.numbers, self.wanted, strict=True)
        return {number: stored.entry(name, self.path) for number, name in named}


def _groups(
    files: Sequence[File], targets: Mapping[int, Types | None], cache: IndexStore
) -> dict[int, _WantedGroup]:
    """Return the groups that hold entries for `targets`, each by the first of those files."""
    name_of = functools.cache(lambda number: cache.entry_name(files[number], None))
    store, groups = GroupStore(cache), {}
    for members in groups_of(files, name_of) if targets else ():
        if numbers := [number for number in members if number in targets]:
            wanted = {
                cache.entry_name(files[n], targets[n]) if targets[n] else name_of(n): Wanted(
                    files[n], targets[n]
                )
                for n in numbers
            }
            path = store.path_of(name_of(members[0]), is_converted=bool(targets[numbers[0]]))
            groups[numbers[0]] = _WantedGroup(path, numbers, wanted)
    return groups


def in_threads(
    work: Callable[[int, IndexingProgress, bool], T],
    numbers: Sequence[int],
    *,
    remote: bool,
    counts: Mapping[int, int] | None = None,
) -> Iterator[tuple[int, T]]:
    """Run `work` for each file on threads. Locked files come last, so ranks share the work.

    `counts` has the files that each number stands for, if that is not one.
    """
    counts = counts or dict.fromkeys(numbers, 1)
    with IndexingProgress(sum(counts.values())) as progress:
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
                    progress.done += counts[number]
                    progress.tick()
        finally:
            progress.stopped = True
            pool.shutdown(cancel_futures=True)
