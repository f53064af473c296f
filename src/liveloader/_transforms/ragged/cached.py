"""Decoded images in the cache. An entry holds an image's planes, and then their shape."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._kernels import codes
from ..._kernels.codes import ADDRESS, CHANNELS, HEIGHT, WIDTH
from ..._types import Array, CacheReader, Integers
from .batch import RaggedImageBatch
from .columns import ImageColumn
from .opening import CHUNK_BYTES
from .scratch import ScratchMemory

LAYOUT = "planes"
"""A part of the entries' key, which sets them apart from those of releases with another layout."""
_SHAPE = struct.Struct("<3I4x")
_CHECK = CHANNELS + 1
"""The last column of a note, after those that locate an image as in a batch's table."""


class CachedImages:
    """The cache's part in one batch: finding its images, and adding those that were missed.

    Looking an entry up holds the GIL for a tenth of the time that its image then takes. So where
    entries are read in place, a note for each row says where its entry was found, and for which
    version of the file.
    """

    def __init__(self, column: ImageColumn, namespace: CacheReader, memory: ScratchMemory) -> None:
        self._column, self._namespace, self._memory = column, namespace, memory
        self.missed: dict[int, tuple[str, str] | None] = {}
        """The identity of each image that was not found, if it has one, by its place."""
        self._copied = 0

    def find(self, rows: Integers) -> Iterator[tuple[Integers, RaggedImageBatch]]:
        """Yield batches of the images that the cache holds, each with its places among `rows`."""
        places, notes = np.arange(len(rows)), None
        versions = self._column.versions(rows.tolist()) if self._namespace.is_in_memory else None
        if versions is not None:
            notes, owner = self._notes()
            # A note's columns XOR to its version, which also shows one that a thread is writing.
            noted = notes[rows]
            is_noted = (np.bitwise_xor.reduce(noted, axis=1) == versions) & (versions != 0)
            if count := int(np.count_nonzero(is_noted)):
                self._namespace.count_hits(count)
                yield places[is_noted], self._batch(noted[is_noted, :_CHECK], owner)
                places = places[~is_noted]
        for found, entries in self._look_up(places.tolist(), rows[places].tolist()):
            located = np.array(list(map(_located, entries)), np.int64)
            # Another thread may have opened the cache anew, and these entries then lie elsewhere.
            if notes is not None and versions is not None and notes is self._notes()[0]:
                checks = np.bitwise_xor.reduce(located, axis=1) ^ versions[found]
                notes[rows[found]] = np.column_stack([located, checks])
            yield np.array(found), self._batch(located, entries)

    def _notes(self) -> tuple[Integers, object]:
        return self._namespace.notes(self._column.number, (len(self._column), _CHECK + 1))

    def _look_up(
        self, places: list[int], rows: list[int]
    ) -> Iterator[tuple[list[int], list[Array]]]:
        found: dict[int, Array] = {}
        for place, row in zip(places, rows, strict=True):
            try:
                identity = self._column.identity(row)
            except Exception:  # opening the image raises again
                self.missed[place] = None
                continue
            if (entry := self._namespace.get(*identity, self._take)) is None:
                self.missed[place] = identity
                continue
            found[place] = entry
            if self._copied >= CHUNK_BYTES:
                yield list(found), list(found.values())
                found, self._copied = {}, 0
        if found:
            yield list(found), list(found.values())

    def _take(self, size: int) -> Array:
        self._copied += size
        return self._memory.take(size)

    def _batch(self, located: Integers, owner: Any) -> RaggedImageBatch:
        table = np.empty((len(located), codes.COLUMNS), np.int64)
        table[:, ADDRESS:_CHECK], table[:, codes.PLACE] = located, codes.WITH_SLACK
        table[:, codes.Y_STEP], table[:, codes.X_STEP] = located[:, WIDTH], 1
        table[:, codes.CHANNEL_STEP] = located[:, HEIGHT] * located[:, WIDTH]
        return RaggedImageBatch(table, self._memory, owner)

    def add(self, places: Integers, images: RaggedImageBatch) -> None:
        """Run the ops of images that were missed, and store the results."""
        for row, planes in enumerate(images.arrays()):
            if row not in images.failures and (identity := self.missed[places[row]]):
                entry = self._memory.take(planes.size + _SHAPE.size)
                entry[: planes.size] = planes.reshape(-1)
                _SHAPE.pack_into(entry.data, planes.size, *planes.shape)
                self._namespace.put(*identity, entry)


def _located(entry: Array) -> tuple[int, int, int, int]:
    """Return the address, height, width and channels of an entry's image."""
    channels, height, width = _SHAPE.unpack_from(entry.data, -_SHAPE.size)
    if channels * height * width + _SHAPE.size != len(entry):
        raise ValueError("A cached image does not have its stated size. Delete the cache's folder.")
    return entry.ctypes.data, height, width, channels
