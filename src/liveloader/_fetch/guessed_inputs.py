"""The images that a guess reads: keeping them apart from the dataset, and noticing a change."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from .._transforms.dense.stored import Stored
from .._transforms.ragged.columns import ImageColumn
from .._types import Array, CacheProvider, CacheReader, Integers
from .sources.encoded_images import EncodedImages, FileColumnImages


class UncountedReads:
    """A guess's use of the cache, which adds no entry and leaves the report's counts alone."""

    def __init__(self, cache: CacheProvider | None) -> None:
        self._cache, self.hits = cache, 0

    def of(self, namespace: CacheReader) -> CacheReader:
        return _UncountedNamespace(namespace, self)

    def take_over_hit(self) -> None:
        assert self._cache is not None
        self._cache.counts["hits"] -= 1
        self.hits += 1


class _UncountedNamespace:
    is_full = True

    def __init__(self, namespace: CacheReader, reads: UncountedReads) -> None:
        self._namespace, self._reads = namespace, reads

    def get(self, sample: str, version: str, *empty: Callable[[int], Array]) -> Array | None:
        if (data := self._namespace.get(sample, version, *empty)) is not None and len(data):
            self._reads.take_over_hit()
        return data

    def put(self, sample: str, version: str, data: Array) -> None:
        pass

    @property
    def is_in_memory(self) -> bool:
        return self._namespace.is_in_memory

    def notes(self, shape: tuple[int, int]) -> tuple[Integers, object]:
        return self._namespace.notes(shape)

    def count_hits(self, count: int) -> None:
        self._reads.hits += count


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


def detached(
    images: Stored | ImageColumn, rows: Integers, reads: UncountedReads
) -> Stored | ImageColumn:
    """Return a column from which these rows can be read, whatever becomes of the dataset."""
    if isinstance(images, Stored):  # it is a copy already
        return images
    own = _CopiedImages(images, rows) if isinstance(images, FileColumnImages) else copy.copy(images)
    own.namespace = None if images.namespace is None else reads.of(images.namespace)
    return own


def versions_of(images: Stored | ImageColumn, rows: Integers) -> Any:
    """Return the rows' pixels or encoded bytes, or for whole files their names and versions."""
    if isinstance(images, Stored):
        return images.array
    if isinstance(images, FileColumnImages | _CopiedImages):
        return [images.read(row) for row in rows.tolist()]
    return [images.identity(row) for row in rows.tolist()]


def same_versions(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return type(first) is type(second) and np.array_equal(first, second)
    return bool(first == second)
