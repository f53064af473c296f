"""The images that a guess reads: keeping them apart from the dataset, and noticing a change."""

from __future__ import annotations

import copy
import io
from typing import Any

import numpy as np

from .._transforms.dense.stored import Stored
from .._transforms.ragged.columns import ImageColumn
from .._types import Array, CacheReader, Integers
from .sources.encoded_images import EncodedImages, FileColumnImages


class _UncountedReads:
    """A guess's use of the cache, which adds no entry and keeps its hits out of the report."""

    is_full = True

    def __init__(self, namespace: CacheReader) -> None:
        self._namespace, self.hits = namespace, 0

    def get(self, sample: str, version: str, *empty: Any, **named: Any) -> Array | None:
        if (data := self._namespace.get(sample, version, *empty, **named)) is not None:
            self._namespace.count_hits(-1)
            self.hits += 1
        return data

    def put(self, sample: str, version: str, data: Array) -> None:
        pass

    @property
    def is_in_memory(self) -> bool:
        return self._namespace.is_in_memory

    def notes(self, column: int, shape: tuple[int, int]) -> tuple[Integers, object]:
        return self._namespace.notes(column, shape)

    def count_hits(self, count: int) -> None:
        self.hits += count


def uncounted_hits(images: Stored | ImageColumn) -> int:
    """Return how many images a `detached` column has taken from the cache."""
    namespace = None if isinstance(images, Stored) else images.namespace
    return namespace.hits if isinstance(namespace, _UncountedReads) else 0


def count_hits(images: Stored | ImageColumn, count: int) -> None:
    if not isinstance(images, Stored) and images.namespace is not None:
        images.namespace.count_hits(count)


class _CopiedImages(EncodedImages):
    """Some rows of a column in mapped files, which the user may truncate once an epoch is over."""

    def __init__(self, images: FileColumnImages, rows: Integers) -> None:
        self._length, self._origin = len(images), images.origin()
        self._data = {row: images.read(row) for row in rows.tolist()}
        is_cached = images.namespace is not None
        self._identities = {row: images.identity(row) for row in self._data if is_cached}

    def __len__(self) -> int:
        return self._length

    def read(self, row: int) -> bytes:
        return self._data[row]

    def origin(self) -> str:
        return self._origin

    def identity(self, row: int) -> tuple[str, str]:
        return self._identities[row]


def detached(images: Stored | ImageColumn, rows: Integers) -> Stored | ImageColumn:
    """Return a column from which these rows can be read, whatever becomes of the dataset."""
    if isinstance(images, Stored):  # it is a copy already
        return images
    own = _CopiedImages(images, rows) if isinstance(images, FileColumnImages) else copy.copy(images)
    own.namespace = None if images.namespace is None else _UncountedReads(images.namespace)
    return own


def versions_of(images: Stored | ImageColumn, rows: Integers) -> Any:
    """Return the rows' pixels or encoded bytes, or for whole files their names and versions."""
    if isinstance(images, Stored):
        return images.array
    if isinstance(images, FileColumnImages | _CopiedImages):
        return [images.read(row) for row in rows.tolist()]
    if open is not io.open:
        raise OSError("the program has replaced open(), so a file's status says nothing")
    if (hashes := images.versions(rows.tolist())) is not None and hashes.all():
        return hashes.tolist()
    return [images.identity(row) for row in rows.tolist()]


def same_versions(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return type(first) is type(second) and np.array_equal(first, second)
    return bool(first == second)
