"""A fused pipeline that begins with steps on 8-bit images, and ends with a `Program`."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from .._fetch.sources.encoded_images import ImageColumn
from .._types import Array, Integers
from .dense.program import Program
from .dense.stored import Stored, within
from .ragged.batch import RaggedImageBatch, ScratchMemory, SourceImage
from .ragged.counter_rng import CounterRNG
from .ragged.kernels import load_kernel
from .ragged.ops import Step, Steps

_CHUNK_BYTES = 10 << 20
"""Images go through all steps a few at a time, so that they stay in the processor's cache."""
_SHAPE = struct.Struct("<3I4x")
_space = ScratchMemory()


class Pipeline:
    def __init__(self, steps: Sequence[Step], shape: Sequence[int], ending: Program) -> None:
        """`shape` is `[C, H, W]`, between the steps and the ending."""
        fixed = next((n for n, step in enumerate(steps) if step.is_random()), len(steps))
        self.prefix, self._rest = Steps(tuple(steps[:fixed])), Steps(tuple(steps[fixed:]))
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
        """As `Program.write`. Gives the error of each slot whose image could not be read."""
        rows, failures = within(rows, len(stored)), {}
        slots = np.arange(len(rows)) if slots is None else slots
        rng = CounterRNG.of(seed, positions[slots])
        while len(rows):
            _space.reset()
            if isinstance(stored, Stored):
                images = self._from_memory(stored, rows)
            else:
                images = self._from_photos(stored, rows)
            count = len(images.rows)
            self._rest.apply(images, images.rows, CounterRNG(rng.streams[:count]))
            batch = Stored(images.batch(self._shape))
            self._ending.write(batch, images.rows, slots[:count], positions, seed, out)
            for row, error in images.failures.items():
                named = (
                    error if isinstance(stored, Stored) else stored.explained(int(rows[row]), error)
                )
                failures[int(slots[row])] = named
            rows, slots, rng = rows[count:], slots[count:], CounterRNG(rng.streams[count:])
        return failures

    def _begin(self, images: RaggedImageBatch, rows: Integers) -> None:
        if len(rows):
            self.prefix.apply(images, rows, CounterRNG(images.rows))

    def _from_memory(self, stored: Stored, rows: Integers) -> RaggedImageBatch:
        """The first few rows, after the deterministic steps."""
        count = -(-_CHUNK_BYTES // max(stored.array[0].size, int(np.prod(self._shape))))
        images = RaggedImageBatch.of_planes(stored.array, rows[:count], _space)
        self._begin(images, images.rows)
        return images

    def _from_photos(self, photos: ImageColumn, rows: Integers) -> RaggedImageBatch:
        """Likewise."""
        pictures: list[SourceImage] = []
        fresh: dict[int, tuple[str, str]] = {}
        namespace, size, least = photos.namespace, 0, int(np.prod(self._shape))
        for place, row in enumerate(rows.tolist()):
            try:
                identity = ("", "") if namespace is None else photos.identity(row)
                kept = None if namespace is None else namespace.get(*identity, _space.take)
                if kept is None:
                    fresh[place] = identity
                pictures.append(photos.open(row) if kept is None else _unpacked(kept))
            except Exception as error:
                pictures.append(error)
            size += least + _space_taken(pictures[-1], is_fresh=place in fresh)
            if size >= _CHUNK_BYTES:
                break
        images, places = (
            RaggedImageBatch.of_pictures(pictures, _space),
            np.array(list(fresh), np.int64),
        )
        self._begin(images, places)
        if namespace is not None and fresh and not namespace.is_full:
            for (place, identity), array in zip(fresh.items(), images.arrays(places), strict=True):
                if place not in images.failures:
                    namespace.put(*identity, _packed(array))
        return images


def _space_taken(picture: SourceImage, *, is_fresh: bool) -> int:
    """What comes from a cache in memory is read where it lies."""
    is_in_place = not is_fresh and isinstance(picture, np.ndarray) and not picture.flags.writeable
    return 0 if is_in_place or isinstance(picture, Exception) else picture.size


def _packed(array: Array) -> Array:
    """The pixels, and then their shape."""
    data = _space.take(array.size + _SHAPE.size)
    data[: array.size] = array.reshape(-1)
    _SHAPE.pack_into(data.data, array.size, *array.shape)
    return data


def _unpacked(data: Array) -> Array:
    return data[: -_SHAPE.size].reshape(_SHAPE.unpack(data[-_SHAPE.size :].tobytes()))
