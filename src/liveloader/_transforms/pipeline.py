"""The fused program that runs ragged ops on 8-bit images and then a dense `Program`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from .._types import Array, CacheReader, Integers
from .dense.program import Program
from .dense.stored import Stored, within
from .ragged.batch import RaggedImageBatch
from .ragged.cached import entry_of, images_of
from .ragged.counter_rng import CounterRNG
from .ragged.kernels import load_kernel
from .ragged.opening import CHUNK_BYTES, Opener
from .ragged.ops import OpSequence, RaggedOp
from .ragged.scratch import ScratchMemory

_Chunks: TypeAlias = Iterator[tuple[Integers, RaggedImageBatch]]
"""Batches after the deterministic prefix, each with its images' places among the wanted rows."""
_scratch = ScratchMemory()


class ImageColumn(ABC):
    """A column of RGB images, which are opened by row."""

    namespace: CacheReader | None = None
    """The part of the cache that holds the deterministic prefix of the images' pipeline."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def open(self, rows: list[int], opener: Opener) -> Iterator[RaggedImageBatch]:
        """Return the images of some rows, in their order, as one or more batches."""

    def identity(self, row: int) -> tuple[str, str]:
        """Return the name and the version of a row's image, for the cache."""
        raise NotImplementedError

    def name(self, row: int) -> str:
        return "an image"

    def explained(self, row: int, error: Exception) -> Exception:
        """Return an error of the same kind that names the row's image."""
        if getattr(error, "filename", None):
            return error
        reason = str(error).partition(" <_io.BytesIO")[0]
        try:
            named = type(error)(f"{self.name(row)}: {reason}")
        except TypeError:
            named = ValueError(f"{self.name(row)}: {reason}")
        return named.with_traceback(error.__traceback__)


class Pipeline:
    """A deterministic `prefix` of ops, the other ops, and an `ending` that takes `[C, H, W]`."""

    def __init__(
        self,
        prefix: list[RaggedOp],
        rest: list[RaggedOp],
        shape: Sequence[int],
        ending: Program,
        *,
        decodes: bool,
    ) -> None:
        self.prefix, self._rest = OpSequence(tuple(prefix)), OpSequence(tuple(rest))
        self._shape, self._ending = shape, ending
        self._own_kernels = {"arrange", "decode"} if decodes else {"arrange"}

    def prepare(self) -> None:
        for name in sorted(self._own_kernels | self.prefix.kernels() | self._rest.kernels()):
            load_kernel(name)
        self._ending.prepare()

    def write(
        self,
        stored: Stored | ImageColumn,
        rows: Integers,
        slots: Integers | None,
        positions: Integers,
        seed: int,
        out: Array,
    ) -> dict[int, Exception]:
        """Write as `Program.write` does. Return the error of each unreadable image by slot."""
        rows, failures = within(rows, len(stored)), {}
        slots = np.arange(len(rows)) if slots is None else slots
        streams = CounterRNG.of(seed, positions[slots]).streams
        most = -(-CHUNK_BYTES // math.prod(self._shape))
        for start in range(0, len(rows), most):
            _scratch.reset()
            for places, images in self._chunks(stored, rows[start : start + most]):
                places = start + places
                self._rest.run(images, images.rows, CounterRNG(streams[places]))
                batch = Stored(images.batch(self._shape))
                self._ending.write(batch, images.rows, slots[places], positions, seed, out)
                for row, error in images.failures.items():
                    if not isinstance(stored, Stored):
                        error = stored.explained(int(rows[places[row]]), error)
                    failures[int(slots[places[row]])] = error
                _scratch.reset()
        return dict(sorted(failures.items()))

    def _after_prefix(self, images: RaggedImageBatch) -> RaggedImageBatch:
        self.prefix.run(images, images.rows, CounterRNG(images.rows))
        return images

    def _chunks(self, stored: Stored | ImageColumn, rows: Integers) -> _Chunks:
        places = np.arange(len(rows))
        if isinstance(stored, Stored):
            yield (
                places,
                self._after_prefix(RaggedImageBatch.of_planes(stored.array, rows, _scratch)),
            )
            return
        namespace, missed = stored.namespace, {}
        if namespace is not None:
            yield from _cached(stored, namespace, rows, missed)
            places = np.array(list(missed), np.int64)
        is_filling = namespace is not None and not namespace.is_full
        opener = Opener(_scratch, decoded_whole=is_filling)
        for images in stored.open(rows[places].tolist(), opener) if len(places) else ():
            own, places = places[: len(images.rows)], places[len(images.rows) :]
            self._after_prefix(images)
            if namespace is not None and is_filling:
                for row, planes in enumerate(images.arrays()):
                    if row not in images.failures and (identity := missed[own[row]]):
                        namespace.put(*identity, entry_of(planes, _scratch))
            yield own, images


def _cached(
    column: ImageColumn,
    namespace: CacheReader,
    rows: Integers,
    missed: dict[int, tuple[str, str] | None],
) -> _Chunks:
    """Yield the images that the cache holds, and note the identity of each other one by place."""
    places, entries, copied = [], [], 0

    def take(size: int) -> Array:  # only a cache in a folder copies
        nonlocal copied
        copied += size
        return _scratch.take(size)

    for place, row in enumerate(rows.tolist()):
        try:
            identity = column.identity(row)
        except Exception:  # opening it raises again
            missed[place] = None
            continue
        if (entry := namespace.get(*identity, take)) is None:
            missed[place] = identity
            continue
        places.append(place)
        entries.append(entry)
        if copied >= CHUNK_BYTES:
            yield np.array(places), images_of(entries, _scratch)
            places, entries, copied = [], [], 0
    if places:
        yield np.array(places), images_of(entries, _scratch)
