"""Shared memory: a worker writes batches into segments, and its parent leases them to the caller.

A segment is an anonymous file, so it needs no /dev/shm and is gone with its last mapping. Its
descriptor crosses over once and is then closed at both ends, so kept batches hold no files open.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._types import Array
from .._util.libc import MAP_FAILED, has_memory_files, libc, memory_file

_MAX_LEASES = 64
"""The number of segments that one process's callers may hold. Further batches are copied out."""
_MAX_IDLE = 4
_POPULATE_READ, _POPULATE_WRITE = 22, 23


def _map(descriptor: int, size: int) -> Any:
    """Map a whole file, and return a buffer over it."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if address == MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"{os.strerror(code)}: could not map {size} bytes for a batch")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, libc().munmap, address, size).atexit = False
    return memory


def _anonymous_file() -> int:
    if has_memory_files():
        with contextlib.suppress(OSError):
            return memory_file("liveloader")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Segment:
    """One shared memory file, as mapped by the worker that writes to it."""

    def __init__(self, number: int, size: int, inherited: Any = None) -> None:
        """Make a segment, or take over a mapping that the parent had when it forked."""
        self.number, self.size = number, size
        self.descriptor = _anonymous_file() if inherited is None else None
        """The file's descriptor, or None once the parent has the file."""
        self._memory, self._populated = inherited, 0
        # Pages that exist are mapped sixteen at a time for reading, and are then writable too.
        self._populate = _POPULATE_WRITE if inherited is None else _POPULATE_READ
        try:
            if self.descriptor is not None:
                os.ftruncate(self.descriptor, size)
                self._memory = _map(self.descriptor, size)
        except OSError:
            self.close_descriptor()
            raise
        self.address = ctypes.addressof(self._memory)
        self.with_parent = False
        self._root: weakref.ref[Array] | None = None

    @property
    def idle(self) -> bool:
        # A collate_fn may keep a batch, to mix it into the next.
        return not self.with_parent and (self._root is None or self._root() is None)

    def use(self, size: int) -> Array:
        if size > self._populated and sys.platform == "linux":  # one call in place of many faults
            start, self._populated = self._populated & -mmap.PAGESIZE, size
            libc().madvise(self.address + start, size - start, self._populate)
        root = np.frombuffer(self._memory, np.uint8)
        self._root = weakref.ref(root)
        return root

    def close_descriptor(self) -> None:
        if self.descriptor is not None:
            os.close(self.detach_descriptor())

    def detach_descriptor(self) -> int:
        """Give the descriptor to the caller, who must close it."""
        descriptor, self.descriptor = self.descriptor, None
        assert descriptor is not None
        return descriptor


class SegmentPool:
    """A worker's shared memory segments, which are reused once the parent releases them."""

    def __init__(self, spares: Sequence[Any] = ()) -> None:
        self._segments: dict[int, Segment] = {}
        self._spares = [Segment(number, len(spare), spare) for number, spare in enumerate(spares)]
        self._numbers = itertools.count(len(spares))
        self._dropped: list[int] = []

    def take(self, used: int) -> tuple[Segment, Array]:
        """Return a segment of at least `used` bytes, which is in use while the array has a view."""
        # Pages that are never touched cost nothing, and round sizes suit batches that vary.
        size = 1 << (used - 1).bit_length()
        candidates = (*self._segments.values(), *self._spares)
        fitting = [s for s in candidates if s.idle and size <= s.size <= 4 * size]
        if fitting:
            segment = min(fitting, key=lambda segment: segment.size)
        else:
            segment = Segment(next(self._numbers), size)
        if segment in self._spares:
            self._spares.remove(segment)
        self._segments[segment.number] = segment
        return segment, segment.use(used)

    def reclaim(self, released: Iterable[tuple[int, bool]]) -> None:
        """Reclaim the segments that the parent has released, and drop those not to be reused."""
        for number, reusable in released:
            self._segments[number].with_parent = False
            if not reusable:
                self._drop(self._segments[number])

    def update(self, sent: Iterable[Segment]) -> tuple[list[Segment], list[int]]:
        """Mark `sent` as the parent's. Return those new to it, and the numbers of dropped ones."""
        if not (self._segments or self._dropped):
            return [], []
        new = []
        for segment in sent:
            segment.with_parent = True
            if segment.descriptor is not None:
                new.append(segment)
        busy = sum(segment.with_parent for segment in self._segments.values())
        idle = [segment for segment in self._segments.values() if segment.idle]
        for segment in idle[: -max(_MAX_IDLE, busy)]:
            self._drop(segment)
        dropped, self._dropped = self._dropped, []
        return new, dropped

    def _drop(self, segment: Segment) -> None:
        del self._segments[segment.number]
        if segment.descriptor is None:
            self._dropped.append(segment.number)
        segment.close_descriptor()


_forks = 0
_leases: dict[int, Any] = {}


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class SegmentLeases:
    """The parent's side of one worker's segments."""

    def __init__(self, spares: Sequence[Any] = ()) -> None:
        self._mapped: dict[int, Any] = dict(enumerate(spares))
        self._is_free: dict[int, bool] = {}
        """For each segment that was ever leased, whether nobody can read it any more."""
        self._released: deque[tuple[int, bool]] = deque()

    def apply(self, created: list[tuple[int, int]], dropped: list[int], files: deque[int]) -> None:
        """Map each new segment, given by its number and size, and forget the dropped ones."""
        for number in dropped:
            self._mapped.pop(number, None)
            self._is_free.pop(number, None)
        for number, size in created:
            descriptor = files.popleft()
            try:
                self._mapped[number] = _map(descriptor, size)
            finally:
                os.close(descriptor)

    def lease(self, number: int, used: int) -> Array:
        """Return a segment's first `used` bytes, which stay unchanged while any view lives."""
        root = np.frombuffer(self._mapped[number], np.uint8, used)
        if len(_leases) >= _MAX_LEASES:
            private = root.copy()
            self.release(number)
            return private
        forks, released, is_free = _forks, self._released, self._is_free
        is_free[number] = False

        def on_last_view(lease: Any) -> None:
            del _leases[id(lease)]
            is_free[number] = forks == _forks  # a child forked since may still read it
            released.append((number, forks == _forks))

        lease = weakref.ref(root, on_last_view)
        _leases[id(lease)] = lease
        return root

    def release(self, number: int) -> None:
        self._released.append((number, True))

    def pop_released(self) -> list[tuple[int, bool]]:
        return [self._released.popleft() for _ in range(len(self._released))]

    def close(self) -> list[Any]:
        """Forget the segments, and return those that have been used and that no caller holds."""
        mapped, self._mapped = self._mapped, {}
        return [memory for number, memory in mapped.items() if self._is_free.get(number)]


class SpareSegments:
    """The segments of a loader's stopped workers, for the next workers that any loader forks.

    A new page costs ten times as much as filling it. A process keeps only the latest such set.
    """

    _latest: Callable[[], SpareSegments | None] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._by_worker: list[list[Any]] = []
        self._pid = 0

    def keep(self, by_worker: list[list[Any]]) -> None:
        self.take()
        self._by_worker, self._pid = by_worker, os.getpid()
        SpareSegments._latest = weakref.ref(self)

    @staticmethod
    def take() -> list[list[Any]]:
        latest, taken = SpareSegments._latest(), []
        while latest is not None:
            try:
                taken.append(latest._by_worker.pop())  # which no two threads can both get
            except IndexError:
                return taken if latest._pid == os.getpid() else []
        return taken

    def clear(self) -> None:
        self._by_worker = []
