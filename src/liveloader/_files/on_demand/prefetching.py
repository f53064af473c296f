"""Fetching blocks on background threads, in the order in which they will be read."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Hashable, Sequence

from ..staging import Busy
from .blocks import BlockSet
from .folder import POLL_SECONDS

_THREADS = 12
_LONGEST_POLL = 0.5


class BlockPrefetcher:
    """The blocks that one process expects to read, which it fetches while there is room.

    It never raises. A block that fails is fetched again when it is read, which raises the error.
    """

    def __init__(self, blocks: BlockSet) -> None:
        self._blocks, self._changed = blocks, threading.Condition()
        self._expected: dict[Hashable, Sequence[int]] = {}
        self._marked: set[int] = set()
        self._waiting: dict[int, None] = {}
        """The blocks that no thread has begun, in order."""
        self._threads = 0

    def expect(self, reader: Hashable, numbers: Sequence[int]) -> None:
        """Replace the blocks that `reader` will read next. They are evicted last."""
        blocks, folder = self._blocks, self._blocks.settings.folder
        with self._changed:
            self._expected[reader] = numbers
            if not numbers:
                del self._expected[reader]
            wanted = dict.fromkeys(itertools.chain.from_iterable(self._expected.values()))
            new, gone = wanted.keys() - self._marked, self._marked - wanted.keys()
            self._marked = set(wanted)
            self._waiting = {n: None for n in wanted if n in new or n in self._waiting}
            with contextlib.suppress(OSError):
                folder.unmark(map(blocks.name, gone), ".ahead")
                if new:
                    folder.mark(map(blocks.name, new), ".ahead")
            while self._threads < min(_THREADS, len(self._marked)) and self._waiting:
                self._threads += 1
                threading.Thread(target=self._work, name="liveloader-fetch", daemon=True).start()
            self._changed.notify_all()

    def _work(self) -> None:
        while (number := self._next()) is not None:
            with contextlib.suppress(Exception):
                self._fetch(number)

    def _next(self) -> int | None:
        with self._changed:
            if not self._waiting or self._blocks.settings.folder.is_closing:
                self._threads -= 1
                return None
            del self._waiting[number := next(iter(self._waiting))]
            return number

    def _fetch(self, number: int) -> None:
        began = time.monotonic()
        while number in self._marked and not self._blocks.settings.folder.is_closing:
            with contextlib.suppress(Busy):
                return self._blocks.fetch(number, wait=False)
            with self._changed:
                self._changed.wait(
                    min(_LONGEST_POLL, 2 * POLL_SECONDS + (time.monotonic() - began) / 8)
                )
        return None
