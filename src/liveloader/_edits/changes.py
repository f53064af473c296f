"""Revision counting, by which readers follow edits and weights at little cost."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Generic

from .._types import T


class ChangeLog(Generic[T]):
    """A revision number and the latest changes. Hold the subclass's lock to write or list them."""

    def __init__(self, capacity: int) -> None:
        self.revision = 0
        self._log: deque[T | None] = deque(maxlen=capacity)

    def _record(self, change: T | None) -> None:
        """Count a change. None stands for one that may concern any index."""
        self._log.append(change)
        self.revision += 1

    def logged_since(self, revision: int) -> list[T] | None:
        """Return the changes after `revision`, or None if they may concern any index."""
        entries = itertools.islice(reversed(self._log), self.revision - revision)
        changes = [change for change in entries if change is not None]
        return changes if len(changes) == self.revision - revision else None


class Derived(ABC, Generic[T]):
    """A value that depends on the edits, and is computed again only after they have changed."""

    _latest: tuple[Any, int, T] | None = None
    """The edits, their revision, and the value for them. Set it to None to drop the value."""

    def current(self, edits: Any) -> T:
        """Return the value under these edits, which is the same object until it changes."""
        latest, revision = self._latest, edits.revision
        if latest is None or latest[:2] != (edits, revision):
            latest = self._latest = edits, revision, self._compute(edits)
        return latest[2]

    @abstractmethod
    def _compute(self, edits: Any) -> T: ...
