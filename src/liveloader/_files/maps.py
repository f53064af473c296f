"""The memory maps of one dataset's files. They hold no descriptor, and survive a fork."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._types import Array, Integers
from .addresses import map_file, mapping_limit
from .change_check import is_unchanged
from .decoding import Types
from .entries import IN_SOURCE, Entry, is_entry
from .file import File
from .group_store import GroupStore, Wanted
from .groups import is_group
from .index_store import IndexStore

_MAX_MAPPED = mapping_limit() // 4
"""The most mappings for one dataset."""
_REMAKES = 3
"""Another process may replace a group again between our making and our mapping it."""


class Mapped:
    """A set of mappings that stays valid while referenced, so no thread's file is unmapped.

    A slot is `2 * file + holder`.
    """

    def __init__(self, slots: int) -> None:
        self.addresses = np.zeros(slots, np.int64)
        self.memories: dict[int, Array] = {}
        """Each mapping by its slot, oldest first. A group's key is minus its address."""
        self._group_slots: dict[int, Integers] = {}

    def add(self, slot: int, memory: Array) -> None:
        self.addresses[slot] = self.memories.setdefault(slot, memory).ctypes.data

    def add_group(self, slots: Integers, offsets: Integers, memory: Array) -> None:
        address = memory.ctypes.data
        self._group_slots[-address], self.memories[-address] = slots, memory
        self.addresses[slots] = address + offsets

    def newest(self, count: int) -> Mapped:
        """Return another set, without all but the last `count` mappings."""
        # In the reverse order of adding, so no address that a thread adds comes without its memory.
        kept = Mapped(0)
        kept.addresses, kept.memories = self.addresses.copy(), self.memories.copy()
        kept._group_slots = self._group_slots.copy()
        for key in list(kept.memories)[: len(kept.memories) - count]:
            del kept.memories[key]
            kept.addresses[kept._group_slots.pop(key, key)] = 0
        return kept


class _GroupLayout(NamedTuple):
    """Where a dataset's slots lie in one version of a group."""

    found_under: str
    path: str
    trailer: bytes
    slots: Integers
    offsets: Integers

    @classmethod
    def of(cls, entries: Mapping[int, Entry]) -> _GroupLayout:
        places = [place for entry in entries.values() if (place := entry.in_group)]
        slots = 2 * np.array(list(entries))[:, None] + [0, 1]
        offsets = np.array([place.offsets for place in places])
        path, held = next(iter(entries.values())).path, offsets >= 0
        return cls(places[0].group, path, places[0].trailer, slots[held], offsets[held])


class _GroupedFiles:
    def __init__(self, entries: Mapping[int, Entry]) -> None:
        self.layout = _GroupLayout.of(entries)
        self.numbers = np.array(list(entries))
        self.checksums = np.array([entry.checksum for entry in entries.values()])
        self.has_copies = len(self.layout.slots) > len(entries)


class Maps:
    _groups: Sequence[_GroupedFiles] = ()

    def __init__(
        self,
        files: Sequence[File],
        entries: Mapping[int, Entry],
        targets: Mapping[int, Types],
        cache: IndexStore,
    ) -> None:
        self._files, self._targets, self._cache = files, targets, cache
        self._entries = {n: entry[:3] for n, entry in entries.items() if not entry.in_group}
        self.sizes = self._sizes_of({number: entry.size for number, entry in entries.items()})
        grouped: dict[str, dict[int, Entry]] = {}
        for number, entry in entries.items():
            if entry.in_group:
                grouped.setdefault(entry.in_group.group, {})[number] = entry
        self._groups = list(map(_GroupedFiles, grouped.values()))
        self._group_of = np.full(2 * len(files), -1, np.int32)
        for number, group in enumerate(self._groups):
            self._group_of[group.layout.slots] = number
        self.mapped = Mapped(2 * len(files))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "mapped"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, mapped=Mapped(2 * len(state["_files"])))

    @functools.cached_property
    def sizes(self) -> Integers:
        """The number of bytes in each slot. Only an earlier pickle lacks it."""
        return self._sizes_of({number: size for number, (_, size, _) in self._entries.items()})

    def _sizes_of(self, entries: Mapping[int, int]) -> Integers:
        sizes = [(entries.get(number, 0), file.size) for number, file in enumerate(self._files)]
        return np.array(sizes, np.int64).reshape(-1)

    def holding(self, slots: Integers) -> tuple[Mapped, Integers]:
        """Map the slots' files. Return the object that keeps them mapped, and their addresses."""
        mapped = self.mapped
        if (addresses := mapped.addresses[slots]).all():
            return mapped, addresses
        if len(mapped.memories) >= _MAX_MAPPED:
            mapped = self.mapped = mapped.newest(_MAX_MAPPED * 7 // 8)
        for slot in set(slots[mapped.addresses[slots] == 0].tolist()):
            if not mapped.addresses.item(slot):
                self._add(slot, mapped)
        return mapped, mapped.addresses[slots]

    def _add(self, slot: int, mapped: Mapped) -> None:
        number, holder = divmod(slot, 2)
        file = self._files[number]
        file.check()
        if self._groups and (group := self._group_of.item(slot)) >= 0:
            self._add_group(self._groups[group], slot, mapped)
            if mapped.addresses.item(slot):
                return
        if holder == IN_SOURCE:
            memory = _map_if(file.path, lambda memory: len(memory) == file.size)
        else:
            memory = self._map_entry(number) if number in self._entries else None
        if memory is None:
            raise file.changed()
        mapped.add(slot, memory)

    def _map_entry(self, number: int) -> Array | None:
        path, size, checksum = self._entries[number]
        is_right = functools.partial(is_entry, size=size, checksum=checksum)
        if (memory := _map_if(path, is_right)) is None:
            # It was cleared, or this is another machine.
            path = self._cache.make(self._files[number], self._targets.get(number)).path
            self._entries[number] = path, size, checksum
            memory = _map_if(path, is_right)
        return memory

    def _add_group(self, group: _GroupedFiles, slot: int, mapped: Mapped) -> None:
        for _ in range(_REMAKES + 1):
            _, path, trailer, slots, offsets = group.layout
            memory = _map_if(path, functools.partial(is_group, trailer=trailer))
            if memory is not None and slot & ~1 in slots:
                return mapped.add_group(slots, offsets, memory)
            self._remake(group, slot // 2)
        return None

    def _remake(self, group: _GroupedFiles, needed: int) -> None:
        """Find a group's entries again, after it was cleared or another dataset added to it."""
        files, targets, cache = self._files, self._targets, self._cache
        # A file that has changed is an error only when it is read.
        numbers = [n for n in group.numbers.tolist() if n == needed or is_unchanged(files[n])]
        names = {n: cache.entry_name(files[n], targets.get(n)) for n in numbers}
        wanted = {name: Wanted(files[n], targets.get(n)) for n, name in names.items()}
        path = group.layout.found_under
        stored = GroupStore(cache).make(path, wanted, copies=group.has_copies)
        checksums = dict(zip(group.numbers.tolist(), group.checksums.tolist(), strict=True))
        for number, name in names.items():
            if stored.members[name].checksum != checksums[number]:
                raise files[number].changed()
        group.layout = _GroupLayout.of({n: stored.entry(name, path) for n, name in names.items()})


def _map_if(path: str, is_right: Callable[[Array], bool]) -> Array | None:
    with contextlib.suppress(FileNotFoundError):
        if is_right(memory := map_file(path)):
            return memory
    return None
