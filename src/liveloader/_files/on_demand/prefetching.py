"""Fetching blocks on background threads, in the order in which they will be read."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Sequence

from ..._util.exiting import start_and_join_at_exit
from ..staging import Busy
from .blocks import BlockSet
from .folder import POLL_SECONDS

_THREADS = 12
_LONGEST_POLL, _IDLE_SECONDS = 0.5, 1.0


class BlockPrefetcher:
    """The blocks that one process expects to read, which it fetches while there is room.

    It never raises. A block that fails is fetched again when it is read, which raises the error.
    """

    def __init__(self, blocks: BlockSet) -> None:
        self._blocks, self._changed = blocks, threading.Condition()
        self._expected: dict[Hashable, Sequence[int]] = {}
        self._marked: dict[int, None] = {}
        self._unwanted: list[int] = []
        """The blocks whose marks are still to be removed, which an interrupt leaves here."""
        self._waiting: dict[int, None] = {}
        """The blocks that no thread has begun, in order."""
        self._idle_until = 0.0
        self._threads, self._turn = 0, threading.Lock()
        """The lock is held until a block has its room, so that a later one cannot take that."""

    def expect(self, reader: Hashable, numbers: Sequence[int]) -> set[int]:
        """Replace the blocks that `reader` will read next. Return those that nobody now expects."""
        blocks, folder = self._blocks, self._blocks.settings.folder
        with self._changed:
            self._expected[reader] = numbers
            if not numbers:
                del self._expected[reader]
            # The latest reader is a batch that is waiting, and the earliest the plan.
            wanted = dict.fromkeys(itertools.chain.from_iterable(reversed(self._expected.values())))
            if wanted.keys() == self._marked.keys():
                return set()
            new, gone = wanted.keys() - self._marked, self._marked.keys() - wanted
            self._unwanted += gone
            self._marked, self._idle_until = wanted, time.monotonic() + _IDLE_SECONDS * bool(wanted)
            self._waiting = {n: None for n in wanted if n in new or n in self._waiting}
            with contextlib.suppress(OSError):
                while self._unwanted:
                    folder.unmark([blocks.name(self._unwanted.pop())], ".ahead")
                if new:
                    folder.mark(map(blocks.name, new), ".ahead")
            while self._threads < min(_THREADS, len(self._marked)) and self._waiting:
                self._threads += 1
                thread = threading.Thread(target=self._work, name="liveloader-fetch", daemon=True)
                start_and_join_at_exit(thread)
            self._changed.notify_all()
        return gone

    def _work(self) -> None:
        while True:
            with contextlib.ExitStack() as turn:
                turn.enter_context(self._turn)
                if (number := self._next()) is None:
                    return
                with contextlib.suppress(Exception):
                    self._fetch(number, turn.close)

    def _next(self) -> int | None:
        with self._changed:
            # A new thread would need a new connection and buffer.
            self._changed.wait_for(lambda: self._waiting, self._idle_until - time.monotonic())
            if not self._waiting or self._blocks.settings.folder.is_closing:
                self._threads -= 1
                return None
            del self._waiting[number := next(iter(self._waiting))]
            return number

    def _fetch(self, number: int, end_turn: Callable[[], None]) -> None:
        began = time.monotonic()
        while number in self._marked and not self._blocks.settings.folder.is_closing:
            with contextlib.suppress(Busy):
                return self._blocks.fetch(number, end_turn)
            with self._changed:
                if next(iter(self._marked), number) in self._waiting:  # a sooner one has come up
                    self._waiting[number] = None
                    self._waiting = {n: None for n in self._marked if n in self._waiting}
                    return None
                self._changed.wait(
                    min(_LONGEST_POLL, POLL_SECONDS + (time.monotonic() - began) / 8)
                )
        return None
