"""The keys of an order whose undelivered rest can be planned again."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._types import Cursor, Integers


class KeyBuffer:
    """Keys by position. What was delivered stays, and the rest can be written again."""

    def __init__(self, keys: Integers | None = None) -> None:
        self._keys = np.empty(0, np.int64) if keys is None else keys
        self.end = len(self._keys)
        """The position after the last key that was written."""
        self._kept: tuple[tuple[int, int], ...] = ()
        """Spans that were delivered out of turn, which writing passes over."""

    def keys(self, start: int, stop: int) -> Integers:
        return self._keys[start : min(stop, self.end)].copy()

    def delivered(self, cursor: Cursor) -> Integers:
        spans = (0, cursor.position), *cursor.ahead
        return np.concatenate([self._keys[start:stop] for start, stop in spans])

    def held(self) -> Integers:
        """All keys, delivered or not."""
        beyond = tuple((max(start, self.end), stop) for start, stop in self._kept)
        return self.delivered(Cursor(self.end, ahead=beyond))

    def rewind(self, cursor: Cursor) -> Integers:
        """Take back the keys that were not delivered, and give them."""
        edges = [cursor.position, *(edge for span in cursor.ahead for edge in span), self.end]
        gaps = [self.keys(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        self.end, self._kept = cursor.position, cursor.ahead
        return np.concatenate(gaps)

    def extend(self, keys: Integers) -> None:
        for start, stop in self._kept:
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
        keys = self._keys[: max([self.end, *(stop for _, stop in self._kept)])]
        narrow = np.min_scalar_type(keys.max(initial=0))
        return {"keys": keys.astype(narrow), "end": self.end, "kept": self._kept}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> KeyBuffer:
        buffer = cls(saved["keys"].astype(np.int64))
        buffer.end, buffer._kept = saved["end"], tuple(map(tuple, saved["kept"]))
        return buffer
