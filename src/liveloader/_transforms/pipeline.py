"""The fused program that runs ragged ops on 8-bit images and then a dense `Program`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from .._types import Array, Integers
from .dense.program import Program
from .dense.stored import Stored, within
from .ragged.batch import RaggedImageBatch
from .ragged.cached import CachedImages
from .ragged.columns import ImageColumn
from .ragged.counter_rng import CounterRNG
from .ragged.kernels import load_kernel
from .ragged.opening import CHUNK_BYTES, Opener
from .ragged.ops import OpSequence, RaggedOp
from .ragged.scratch import ScratchMemory

_scratch = ScratchMemory()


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
        self._own_kernels = {"arrange", "decode", "files"} if decodes else {"arrange"}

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

    def _chunks(
        self, stored: Stored | ImageColumn, rows: Integers
    ) -> Iterator[tuple[Integers, RaggedImageBatch]]:
        """Yield batches after the deterministic prefix, each with its places among the `rows`."""
        places = np.arange(len(rows))
        if isinstance(stored, Stored):
            yield (
                places,
                self._after_prefix(RaggedImageBatch.of_planes(stored.array, rows, _scratch)),
            )
            return
        cache = None
        if stored.namespace is not None:
            cache = CachedImages(stored, stored.namespace, _scratch)
            yield from cache.find(rows)
            if not cache.missed:
                return
            places = np.array(list(cache.missed), np.int64)
            cache = None if stored.namespace.is_full else cache
        opener = Opener(_scratch, decoded_whole=cache is not None)
        for images in stored.open(rows[places].tolist(), opener):
            own, places = places[: len(images.rows)], places[len(images.rows) :]
            self._after_prefix(images)
            if cache is not None:
                cache.add(own, images)
            yield own, images
