"""The keys of an order whose undelivered rest can be planned again."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._types import Cursor, Integers


class KeyBuffer:
    """A buffer of keys by position, in which the undelivered ones can be written again."""

    def __init__(self, keys: Integers | None = None) -> None:
        self._keys = np.empty(0, np.int64) if keys is None else keys
        self.end = len(self._keys)
        """The position after the last key that was written."""
        self._ahead: tuple[tuple[int, int], ...] = ()
        """The spans that were delivered out of turn, which writing passes over."""

    def keys(self, start: int, stop: int) -> Integers:
        return self._keys[start : min(stop, self.end)].copy()

    def delivered(self, cursor: Cursor) -> Integers:
        spans = (0, cursor.position), *cursor.ahead
        return np.concatenate([self._keys[start:stop] for start, stop in spans])

    def held(self) -> Integers:
        """Return all keys in the buffer, delivered or not."""
        beyond = tuple((max(start, self.end), stop) for start, stop in self._ahead)
        return self.delivered(Cursor(self.end, ahead=beyond))

    def rewind(self, cursor: Cursor) -> Integers:
        """Remove and return the keys that were not delivered."""
        edges = [cursor.position, *(edge for span in cursor.ahead for edge in span), self.end]
        gaps = [self.keys(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        self.end, self._ahead = cursor.position, cursor.ahead
        return np.concatenate(gaps)

    def extend(self, keys: Integers) -> None:
        for start, stop in self._ahead:
            if start >= self.end and len(keys) > start - self.end:
                gap = start - self.end
                self._append(keys[:gap])
                keys, self.end = keys[gap:], stop
        self._append(keys)

    def _append(self, keys: Integers) -> None:
        stop = self.end + len(keys)
        if stop > len(self._keys):
            grown = np.zeros(max(stop, 2 * self.end), np.int64)
            grown[: len(self._keys)] = self._keys
            self._keys = grown
        self._keys[self.end : stop] = keys
        self.end = stop

    def save(self) -> dict[str, Any]:
        keys = self._keys[: max([self.end, *(stop for _, stop in self._ahead)])]
        narrow = np.min_scalar_type(keys.max(initial=0))
        return {"keys": keys.astype(narrow), "end": self.end, "kept": self._ahead}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> KeyBuffer:
        buffer = cls(saved["keys"].astype(np.int64))
        buffer.end, buffer._ahead = saved["end"], tuple(map(tuple, saved["kept"]))
        return buffer
