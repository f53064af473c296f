"""A few shared integers, by which a busy worker and its parent keep each other informed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .._compat.cpython import shared_arena
from .._types import T

_JOB, _ROW, _CLOSING, _CANCELLED = range(4)
_RING = 252
IDLE = NO_ROW = -1


class Cancelled(BaseException):
    """Unwinds a job that is no longer wanted. No `except Exception` may stop it."""


class WorkerStatus:
    """Shows which row of which job the worker is reading, and which jobs are called off."""

    def __init__(self, arena: Any = None) -> None:
        # Not from the common heap: a dataset's shared values would send the same file twice.
        self._arena = arena or shared_arena(8 * (_CANCELLED + _RING))
        self._cells = memoryview(self._arena.buffer).cast("q")
        if arena is None:
            self.show(IDLE)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerStatus, (self._arena,)

    def cancel(self, job: int) -> None:
        """Jobs count from 1. If the ring overflows, the only loss is some work done in vain."""
        self._cells[_CANCELLED + job % _RING] = job

    def cancel_all(self) -> None:
        self._cells[_CLOSING] = True

    def place(self) -> tuple[int, int]:
        return self._cells[_JOB], self._cells[_ROW]

    def show(self, job: int) -> None:
        self._cells[_JOB], self._cells[_ROW] = job, NO_ROW

    def is_cancelled(self, job: int) -> bool:
        return bool(self._cells[_CLOSING]) or self._cells[_CANCELLED + job % _RING] == job

    def watch(self, items: Iterable[T], rows: Iterable[int] | None = None, /) -> Iterator[T]:
        cells = self._cells
        job = cells[_JOB]
        flag = _CANCELLED + job % _RING
        shown = enumerate(items) if rows is None else zip(rows, items, strict=True)
        try:
            for cells[_ROW], item in shown:
                if cells[flag] == job or cells[_CLOSING]:
                    raise Cancelled
                yield item
        finally:
            cells[_ROW] = NO_ROW
