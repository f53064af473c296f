"""The blocks that one process has mapped, each of which is pinned against eviction meanwhile."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from typing import Any

import numpy as np

from ..._types import Array, Integers
from ..maps import Mapped
from ..staging import naming_errors
from .blocks import BlockSet

_TICK_SECONDS = 0.01
_IDLE_SECONDS = 5.0
_MAX_MAPPED = 8192


class PinnedMaps:
    """Mappings that are dropped when a process needs room and they are not being read.

    A thread sees to that, since a worker that holds old blocks may never be given another task. As
    in `Maps`, a block's slot is twice its number.
    """

    def __init__(self, blocks: BlockSet) -> None:
        self._blocks, self._lock = blocks, threading.Lock()
        self.mapped, self.sizes = Mapped(2 * len(blocks)), np.zeros(2 * len(blocks), np.int64)
        self.views: Any = None
        """An object that holds views of the mappings, and so is dropped with any of them."""
        self._reads: dict[int, Collection[int]] = {}
        """The blocks that each thread reads. Its next read replaces what an interrupt left."""
        self._recent: set[int] = set()
        self._is_watched = False

    def holding(self, slots: Integers) -> tuple[Mapped, Integers]:
        """Return the object that keeps the slots mapped, and their addresses, after `begin`."""
        mapped = self.mapped
        addresses = mapped.addresses[slots]
        assert addresses.all()
        return mapped, addresses

    def begin(self, numbers: Collection[int]) -> bool:
        """Keep these blocks mapped until this thread's `end`. Return whether all of them are."""
        with self._lock:
            self._reads[threading.get_ident()] = numbers
            memories = self.mapped.memories
            return all(2 * number in memories for number in numbers)

    def open(self, number: int) -> None:
        """Begin to read one block in place of any others, fetching it first if need be."""
        if not self.begin((number,)):
            self._blocks.settings.folder.uninterrupted(lambda: self._open(number))

    def end(self) -> None:
        with self._lock:
            self._recent.update(self._reads.pop(threading.get_ident(), ()))

    def _open(self, number: int) -> None:
        blocks, folder = self._blocks, self._blocks.settings.folder
        unneeded = names = [blocks.name(number)]
        with naming_errors(blocks.file_of(number), folder.path):
            folder.mark(names, ".pin")
        try:
            while (memory := blocks.map(number)) is None:
                blocks.fetch(number)
            with self._lock:
                if 2 * number not in self.mapped.memories:
                    self._add(2 * number, memory)
                    unneeded = []
        finally:
            folder.unmark(unneeded, ".pin")

    def _add(self, slot: int, memory: Array) -> None:
        self.mapped.memories[slot], self.sizes[slot] = memory, len(memory)
        self.mapped.addresses[slot] = memory.ctypes.data
        if not self._is_watched:
            self._is_watched = True
            threading.Thread(target=self._watch, name="liveloader-unpin", daemon=True).start()

    def _watch(self) -> None:
        folder = self._blocks.settings.folder
        pressure, last_read = folder.pressure(), time.monotonic()
        while True:
            time.sleep(_TICK_SECONDS)
            before, pressure, now = pressure, folder.pressure(), time.monotonic()
            asked = folder.asked_to_unpin() if pressure != before else ()
            with self._lock:
                recent, self._recent = self._recent, set()
                last_read = now if recent else last_read
                all_go = now - last_read > _IDLE_SECONDS or len(self.mapped.memories) > _MAX_MAPPED
                dropped = self._drop(recent, None if all_go else asked) if all_go or asked else []
                self._is_watched = is_watched = bool(self.mapped.memories)
            folder.unmark(map(self._blocks.name, dropped), ".pin")
            if not is_watched:
                return

    def release(self, numbers: Collection[int]) -> None:
        """Unmap and unpin these blocks, unless they are being read."""
        with self._lock:
            dropped = self._drop(set(), set(map(self._blocks.name, numbers)))
        self._blocks.settings.folder.unmark(map(self._blocks.name, dropped), ".pin")

    def _drop(self, recent: set[int], names: Collection[str] | None) -> list[int]:
        """Unmap the blocks with these names, or all, unless in use. Return their numbers."""
        old, kept = self.mapped, recent.union(*self._reads.values())
        numbers = [slot // 2 for slot in old.memories]
        kept.update(n for n in numbers if names is not None and self._blocks.name(n) not in names)
        dropped = [number for number in numbers if number not in kept]
        if dropped:  # a new object, since a thread that is reading relies on the old one
            mapped = Mapped(len(old.addresses))
            mapped.memories = {s: memory for s, memory in old.memories.items() if s // 2 in kept}
            mapped.addresses[[*mapped.memories]] = old.addresses[[*mapped.memories]]
            self.mapped, self.views = mapped, None
        return dropped

    def abandon(self) -> None:
        """Unmap everything in a forked child, which has neither the pins nor the thread."""
        self.mapped.memories.clear()
        self.mapped.addresses[:], self.views = 0, None
