"""The memory maps of one dataset's files. They hold no descriptor, and survive a fork."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._types import Array, Integers
from .addresses import map_file
from .decoding import Types
from .entries import IN_SOURCE, Entry, checksum_of
from .file import File
from .index_store import IndexStore

_MAX_MAPPED = 16384
"""The most mappings for one dataset: a quarter of what Linux allows a process."""


class Mapped:
    """A set of mappings that stays valid while referenced, so no thread's file is unmapped.

    A slot is `2 * file + holder`.
    """

    def __init__(self, slots: int) -> None:
        self.addresses = np.zeros(slots, np.int64)
        self.memories: dict[int, Array] = {}


class Maps:
    def __init__(
        self,
        files: Sequence[File],
        entries: Mapping[int, Entry],
        targets: Mapping[int, Types],
        cache: IndexStore,
    ) -> None:
        self._files, self._targets, self._cache = files, targets, cache
        self._entries = {number: entry[:3] for number, entry in entries.items()}
        self.mapped = Mapped(2 * len(files))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "mapped": Mapped(2 * len(self._files))}

    @functools.cached_property
    def sizes(self) -> Integers:
        """The number of bytes in each slot."""
        sizes = np.zeros((len(self._files), 2), np.int64)
        for number, (_, size, _) in self._entries.items():
            sizes[number] = size, self._files[number].size
        return sizes.reshape(-1)

    def holding(self, slots: Integers) -> tuple[Mapped, Integers]:
        """Map the slots' files. Return the object that keeps them mapped, and their addresses."""
        mapped = self.mapped
        if (addresses := mapped.addresses[slots]).all():
            return mapped, addresses
        if len(mapped.memories) >= _MAX_MAPPED:
            mapped = self.mapped = Mapped(len(mapped.addresses))
        for slot in set(slots[mapped.addresses[slots] == 0].tolist()):
            memory = mapped.memories.setdefault(slot, self._map(*divmod(slot, 2)))
            mapped.addresses[slot] = memory.ctypes.data
        return mapped, mapped.addresses[slots]

    def _map(self, number: int, holder: int) -> Array:
        file = self._files[number]
        file.check()
        if holder == IN_SOURCE:
            if len(memory := map_file(file.path)) != file.size:
                raise file.changed()
            return memory
        if (cached := self._map_entry(number)) is None:
            # It was cleared, or this is another machine.
            self._cache.make(file, self._targets.get(number))
            if (cached := self._map_entry(number)) is None:
                raise file.changed()
        return cached

    def _map_entry(self, number: int) -> Array | None:
        path, size, checksum = self._entries[number]
        with contextlib.suppress(FileNotFoundError):
            memory = map_file(path)
            if (len(memory), checksum_of(memory)) == (size, checksum):
                return memory
        return None
