"""One loader's use of a cache: its entries, and the caching of whole samples in them."""

from __future__ import annotations

import hashlib
import uuid
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from .._types import Array, CacheableWork, Integers
from .._util.rng import global_draws
from .._util.stopwatch import CACHING, timed
from .arena import Arena, room_for
from .backends import DiskBackend, backend_for
from .codec import Unpackable, pack, unpack
from .fingerprints import Fingerprint
from .options import Cache


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()


def _empty(size: int) -> Array:
    return np.empty(size, np.uint8)


class SampleCache:
    """A loader's cache: the namespaces that its pipeline asks for, opened as one arena.

    A worker process uses the arena that its parent opened. No failure here ever fails a batch.
    """

    def __init__(self, options: Cache) -> None:
        self.options = options
        self.run = uuid.uuid4().hex
        """The key of a source that has no identity, which holds for this run only."""
        self._wanted: set[str] = set()
        self._name: str | None = None
        self._opened: tuple[DiskBackend, Arena] | None = None
        self.is_full = False
        self.counts: Counter[str] = Counter()
        """The "hits", the entries that were "kept" or found "no room", and the "failures"."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def take_counts(self) -> dict[str, int]:
        """Return the counts and reset them, for a worker process to send to its parent."""
        counts, self.counts = self.counts, Counter()
        return dict(counts)

    def begin(self) -> None:
        self._wanted = set()

    def namespace(self, description: str, user: str = "") -> CacheNamespace:
        """Return the namespace for the work that `description` spells out in full.

        In memory, each `user` of the same work has a budget of its own.
        """
        self._wanted.add(description + ("" if self.options.dir else user))
        return CacheNamespace(self, _digest(description).hex())

    def cached(self, work: CacheableWork) -> CachedSamples:
        return CachedSamples(work, self)

    def open(self) -> None:
        name = _digest("\n".join(sorted(self._wanted))).hex() if self._wanted else None
        if name != self._name:
            self._name, self._opened = name, None
        self._open()

    def renew(self) -> None:
        """Forget what came from a source with no identity."""
        self.run = uuid.uuid4().hex

    def _open(self) -> None:
        held, self._opened, self.is_full = self.arena, None, True
        if self._name is not None:
            try:
                backend = backend_for(self.options.dir, self.options.size)
                with backend.locked():
                    self._opened, self.is_full = (backend, backend.open(self._name, held)), False
            except OSError as error:
                self._stop_caching(error)

    def _stop_caching(self, error: OSError) -> None:
        self.is_full = True
        self.counts["failures"] += 1
        where = self.options.dir or "memory"
        warnings.warn(f"The cache in {where} takes no more this epoch: {error}", stacklevel=3)

    @timed(CACHING)
    def get(self, key: bytes, stamp: bytes, empty: Callable[[int], Array]) -> Array | None:
        if self._opened is None:
            return None
        (backend, arena), data = self._opened, None
        try:
            if (found := arena.find(key)) is not None:
                data = arena.data(*found, empty) if found[1].stamp == stamp else None
                if data is None:
                    with backend.locked():
                        if (header := arena.header()) and arena.find(key) == found:
                            arena.retire(header, *found)
        except OSError as error:
            self._stop_caching(error)
        if data is not None and len(data):  # an empty entry only marks a file as sound
            self.counts["hits"] += 1
        return data

    @timed(CACHING)
    def put(self, key: bytes, stamp: bytes, data: Array) -> None:
        if self._opened is None or self.is_full:
            return
        (backend, arena), size = self._opened, room_for(len(data))
        try:
            with backend.locked():
                if (header := arena.header()) is None or arena.find(key):
                    return
                if backend.make_room(arena, header.end, size):
                    arena.add(header, key, stamp, data)
                    self.counts["kept"] += bool(len(data))
                    return
                self.counts.update({"no room": 1, "bytes without room": size})
                if 10 * size < self.options.size:  # or else it is just one huge sample
                    self.is_full = True
        except OSError as error:
            self._stop_caching(error)

    @property
    def arena(self) -> Arena | None:
        return self._opened and self._opened[1]

    def usage(self) -> tuple[int, int]:
        """Return the number of entries, and the bytes of the budget that are taken."""
        header = self.arena and self.arena.header()
        return (header.entries, header.end) if header else (0, 0)


class CacheNamespace:
    def __init__(self, sample_cache: SampleCache, name: str) -> None:
        self._sample_cache, self._name = sample_cache, name

    @property
    def is_full(self) -> bool:
        return self._sample_cache.is_full

    def get(
        self, sample: str, version: str, empty: Callable[[int], Array] = _empty
    ) -> Array | None:
        return self._sample_cache.get(_digest(self._name + sample), _digest(version), empty)

    def put(self, sample: str, version: str, data: Array) -> None:
        self._sample_cache.put(_digest(self._name + sample), _digest(version), data)

    @property
    def is_in_memory(self) -> bool:
        return (arena := self._sample_cache.arena) is not None and arena.in_memory

    def notes(self, column: int, shape: tuple[int, int]) -> tuple[Integers, object]:
        arena = self._sample_cache.arena
        tables = {} if arena is None else arena.notes
        if (table := tables.get((self._name, column))) is None or table.shape != shape:
            table = tables[self._name, column] = np.zeros(shape, np.int64)
        return table, arena

    def count_hits(self, count: int) -> None:
        self._sample_cache.counts["hits"] += count


class CachedSamples:
    """A function that gives `work.finish(work.read(index))`, from the cache where it can."""

    def __init__(self, work: CacheableWork, cache: SampleCache) -> None:
        self._work, self._fingerprint = work, Fingerprint(work.depends_on)
        self._namespace = cache.namespace(f"samples {self._fingerprint.digest}")
        self._cache, self._is_usable = cache, True

    def __call__(self, index: Any) -> Any:
        read, finish, identify, _ = self._work
        if not self._is_usable:
            return finish(read(index))
        source = read(index) if identify is None else None

        def make() -> Any:
            return finish(source if identify is None else read(index))

        try:
            identity = _by_content(index, source) if identify is None else identify(index)
        except Unpackable as kind:
            self._stop_caching(f"a sample holds {kind}")
            return make()
        if (data := self._namespace.get(*identity)) is not None:
            return unpack(data)
        if self._namespace.is_full:
            return make()
        before = global_draws()
        sample, holds = self._fingerprint.run(make)
        try:
            if global_draws() != before or self._fingerprint.draws:
                self._stop_caching("what was declared deterministic draws random numbers")
            elif holds:
                self._namespace.put(*identity, pack(sample))
        except Unpackable as kind:
            self._stop_caching(f"a sample holds {kind}")
        return sample

    def _stop_caching(self, reason: str) -> None:
        self._is_usable = False
        self._cache.counts["failures"] += 1
        warnings.warn(f"These samples are not cached, because {reason}.", stacklevel=2)


def _by_content(index: Any, sample: Any) -> tuple[str, str]:
    return repr(index), hashlib.sha256(pack(sample).data).hexdigest()
