"""Shared integers by which a worker reports its progress, and its parent cancels jobs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .._compat.cpython import shared_arena
from .._types import T

_JOB, _ROW, _CLOSING, _COMPILING, _CANCELLED = range(5)
_RING = 252
IDLE = NO_ROW = -1


class Cancelled(BaseException):
    """The exception that unwinds a cancelled job. No `except Exception` may stop it."""


class WorkerStatus:
    """The job and row that a worker is reading, and the jobs that its parent has cancelled."""

    def __init__(self, arena: Any = None) -> None:
        # Not from the common heap: a dataset's shared values would send the same file twice.
        self._arena = arena or shared_arena(8 * (_CANCELLED + _RING))
        self._cells = memoryview(self._arena.buffer).cast("q")
        self._times = memoryview(self._arena.buffer).cast("d")
        if arena is None:
            self.set_job(IDLE)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerStatus, (self._arena,)

    def cancel(self, job: int) -> None:
        """Cancel a job by its number, from 1. If the ring overflows, some work is done in vain."""
        self._cells[_CANCELLED + job % _RING] = job

    def cancel_all(self) -> None:
        self._cells[_CLOSING] = True

    def job_and_row(self) -> tuple[int, int]:
        return self._cells[_JOB], self._cells[_ROW]

    def set_job(self, job: int) -> None:
        self._cells[_JOB], self._cells[_ROW] = job, NO_ROW

    def compiling_until(self) -> float:
        """Return when the worker last compiled a kernel, which is infinity while it does."""
        return self._times[_COMPILING]

    def set_compiling_until(self, time: float) -> None:
        self._times[_COMPILING] = time

    def is_cancelled(self, job: int) -> bool:
        return bool(self._cells[_CLOSING]) or self._cells[_CANCELLED + job % _RING] == job

    def watch(self, items: Iterable[T], rows: Iterable[int] | None = None, /) -> Iterator[T]:
        cells = self._cells
        job = cells[_JOB]
        flag = _CANCELLED + job % _RING
        numbered = enumerate(items) if rows is None else zip(rows, items, strict=True)
        try:
            for cells[_ROW], item in numbered:
                if cells[flag] == job or cells[_CLOSING]:
                    raise Cancelled
                yield item
        finally:
            cells[_ROW] = NO_ROW
