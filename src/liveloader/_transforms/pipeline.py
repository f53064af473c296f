"""The fused program that runs ragged ops on 8-bit images and then a dense `Program`."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from .._types import Array, CacheReader, Integers
from .dense.program import Program
from .dense.stored import Stored, within
from .ragged.batch import RaggedImageBatch, ScratchMemory, SourceImage
from .ragged.counter_rng import CounterRNG
from .ragged.kernels import load_kernel
from .ragged.ops import OpSequence, RaggedOp

_CHUNK_BYTES = 10 << 20
"""The size of the chunks that go through all ops, so that they stay in the processor's cache."""
_SHAPE = struct.Struct("<3I4x")
_scratch = ScratchMemory()


class ImageColumn(ABC):
    """A column of RGB images, which are opened by row."""

    namespace: CacheReader | None = None
    """The part of the cache that holds the deterministic prefix of the images' pipeline."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def open(self, row: int) -> SourceImage: ...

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
        self, prefix: list[RaggedOp], rest: list[RaggedOp], shape: Sequence[int], ending: Program
    ) -> None:
        self.prefix, self._rest = OpSequence(tuple(prefix)), OpSequence(tuple(rest))
        self._shape, self._ending = shape, ending

    def prepare(self) -> None:
        for name in sorted({"arrange", *self.prefix.kernels(), *self._rest.kernels()}):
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
        rng = CounterRNG.of(seed, positions[slots])
        while len(rows):
            _scratch.reset()
            if isinstance(stored, Stored):
                images = self._from_memory(stored, rows)
            else:
                images = self._from_reader(stored, rows)
            count = len(images.rows)
            self._rest.run(images, images.rows, CounterRNG(rng.streams[:count]))
            batch = Stored(images.batch(self._shape))
            self._ending.write(batch, images.rows, slots[:count], positions, seed, out)
            for row, error in images.failures.items():
                if not isinstance(stored, Stored):
                    error = stored.explained(int(rows[row]), error)
                failures[int(slots[row])] = error
            rows, slots, rng = rows[count:], slots[count:], CounterRNG(rng.streams[count:])
        return failures

    def _run_prefix(self, images: RaggedImageBatch, rows: Integers) -> None:
        if len(rows):
            self.prefix.run(images, rows, CounterRNG(images.rows))

    def _from_memory(self, stored: Stored, rows: Integers) -> RaggedImageBatch:
        """Return the first chunk of the rows, after the deterministic prefix."""
        count = -(-_CHUNK_BYTES // max(stored.array[0].size, int(np.prod(self._shape))))
        images = RaggedImageBatch.of_planes(stored.array, rows[:count], _scratch)
        self._run_prefix(images, images.rows)
        return images

    def _from_reader(self, reader: ImageColumn, rows: Integers) -> RaggedImageBatch:
        """Return the first chunk of the rows after the prefix, from the cache where it has them."""
        sources: list[SourceImage] = []
        fresh: dict[int, tuple[str, str]] = {}
        namespace, size, least = reader.namespace, 0, int(np.prod(self._shape))
        for place, row in enumerate(rows.tolist()):
            try:
                identity = ("", "") if namespace is None else reader.identity(row)
                cached = None if namespace is None else namespace.get(*identity, _scratch.take)
                if cached is None:
                    fresh[place] = identity
                sources.append(reader.open(row) if cached is None else _unpacked(cached))
            except Exception as error:
                sources.append(error)
            size += least + _scratch_bytes(sources[-1], is_fresh=place in fresh)
            if size >= _CHUNK_BYTES:
                break
        images = RaggedImageBatch.of_images(sources, _scratch)
        places = np.array(list(fresh), np.int64)
        self._run_prefix(images, places)
        if namespace is not None and fresh and not namespace.is_full:
            for (place, identity), array in zip(fresh.items(), images.arrays(places), strict=True):
                if place not in images.failures:
                    namespace.put(*identity, _packed(array))
        return images


def _scratch_bytes(source: SourceImage, *, is_fresh: bool) -> int:
    # What comes from a cache in memory is read where it lies.
    is_in_place = not is_fresh and isinstance(source, np.ndarray) and not source.flags.writeable
    return 0 if is_in_place or isinstance(source, Exception) else source.size


def _packed(array: Array) -> Array:
    """Return an image's cache entry: its pixels, and then their shape."""
    data = _scratch.take(array.size + _SHAPE.size)
    data[: array.size] = array.reshape(-1)
    _SHAPE.pack_into(data.data, array.size, *array.shape)
    return data


def _unpacked(data: Array) -> Array:
    return data[: -_SHAPE.size].reshape(_SHAPE.unpack(data[-_SHAPE.size :].tobytes()))
