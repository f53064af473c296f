"""The samples' lengths, sorted into narrow buckets that depend on no budget and no seed.

Saved states count the delivered samples of each bucket, so the buckets and their shuffles are part
of the stored format.
"""

from __future__ import annotations

import functools
import zlib

import numpy as np

from ..._types import NO_INDICES, Array, Integers
from ..._util.rng import GOLDEN, scramble

_DROPPED_BITS = 18
"""Five bits of a float32's fraction are kept, so a bucket spans at most 1/32 of its lengths."""
EXCLUDED = 1 << (31 - _DROPPED_BITS)
"""The bucket of the excluded samples, which comes after all others."""
_PIECE = 1 << 18


def buckets_of(lengths: Array) -> Array:
    """Return the bucket of each length. Longer ones come first, and a round one ends its bucket."""
    with np.errstate(over="ignore"):
        bits = np.abs(lengths).astype(np.float32).view(np.int32)
    numbers: Array = EXCLUDED - 1 - (np.maximum(bits - 1, 0) >> _DROPPED_BITS)
    return numbers.astype(np.uint16)


def count_by_bucket(buckets: Array) -> Integers:
    counts = np.zeros(EXCLUDED + 1, np.int64)
    for start in range(0, len(buckets), _PIECE):  # or NumPy would widen them all at once
        counts += np.bincount(buckets[start : start + _PIECE], minlength=len(counts))
    return counts


def hashed_fractions(numbers: Integers, seed: int) -> Array:
    """Return a number in [0, 1) for each of `numbers`, which depends only on it and the seed."""
    hashes = scramble(numbers.astype(np.uint64) * np.uint64(GOLDEN) + np.uint64(seed))
    fractions: Array = (hashes >> np.uint64(11)) * 2.0**-53
    return fractions


class Buckets:
    """Each sample's length and bucket, as stored or under a loader's edits. It never changes.

    Attributes:
        numbers: The buckets that have samples, in order. `counts` and `tops` go by this list.
        tops: The greatest length of each of those buckets. Edits never lower it.
    """

    numbers: Integers
    tops: Array

    def __init__(
        self, lengths: Array, stored: Buckets | None = None, excluded: Integers = NO_INDICES
    ) -> None:
        self.lengths, self.excluded, self._stored = lengths, excluded, stored
        tops = np.zeros(EXCLUDED)
        if stored is None:
            self.of_sample = np.empty(len(lengths), np.uint16)
            pieces: list[slice | Integers] = [
                slice(start, start + _PIECE) for start in range(0, len(lengths), _PIECE)
            ]
        else:
            self.of_sample, tops[stored.numbers] = stored.of_sample.copy(), stored.tops
            pieces = (
                [] if lengths is stored.lengths else [np.flatnonzero(lengths != stored.lengths)]
            )
        for piece in pieces:
            self.of_sample[piece] = buckets_of(lengths[piece])
            np.maximum.at(tops, self.of_sample[piece], lengths[piece])
        self.of_sample[excluded[excluded < len(lengths)]] = EXCLUDED
        counts = count_by_bucket(self.of_sample)[:EXCLUDED]
        self.numbers = np.flatnonzero(counts)
        self.counts, self.tops = counts[self.numbers], tops[self.numbers]
        self.index_type = np.int32 if len(lengths) < 2**30 else np.int64

    @property
    def stored(self) -> Buckets:
        """The buckets without the edits."""
        return self._stored or self

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.of_sample.astype("<u2", copy=False).data)

    @functools.cached_property
    def sorted_indices(self) -> Array:
        return self.of_sample.argsort(kind="stable").astype(self.index_type)

    def start_of(self, numbers: Array) -> Array:
        """Return how many samples lie in the buckets before each of these."""
        starts: Array = np.append(0, self.counts.cumsum())[self.numbers.searchsorted(numbers)]
        return starts

    def split(self, indices: Array) -> list[Array]:
        """Return a view of each bucket's part of `indices`, which are sorted by bucket."""
        return np.split(indices, self.counts.cumsum())[:-1]


class Shuffle:
    """One epoch's order of the samples within each stored bucket. Without a seed it is by index."""

    def __init__(self, stored: Buckets, seed: int | None) -> None:
        self.stored, self.seed, self.indices = stored, seed, stored.sorted_indices
        if seed is not None:
            self.indices = self.indices.copy()
            # NumPy keeps this generator's streams from release to release, unlike its newer ones.
            generator = np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32])
            for part in stored.split(self.indices):
                generator.shuffle(part)

    def queue(self, buckets: Buckets, delivered: Array) -> Array:
        """Return the samples that are to come, sorted by the buckets that they are in now."""
        stored = self.stored
        if buckets is stored and not len(delivered):
            return self.indices
        is_due = buckets.of_sample != EXCLUDED
        is_due[delivered] = False
        moved = np.flatnonzero(is_due & (buckets.of_sample != stored.of_sample))
        is_due[moved] = False
        is_kept = is_due[self.indices]
        if not len(moved):
            return self.indices[is_kept]  # type: ignore[no-any-return]
        # Its place in the new bucket must not depend on what was delivered, nor on other edits.
        shares = moved / len(is_due) if self.seed is None else hashed_fractions(moved, self.seed)
        order = np.lexsort((shares, buckets.of_sample[moved]))
        moved, numbers = moved[order], buckets.of_sample[moved[order]]
        starts, stops = stored.start_of(numbers), stored.start_of(numbers + 1)
        places = starts + (shares[order] * (stops - starts)).astype(np.int64)
        return np.insert(self.indices, places, moved)[np.insert(is_kept, places, True)]  # type: ignore[no-any-return]

    def compress(self, delivered: Array) -> tuple[Integers, Integers]:
        """Describe a set of samples as a prefix of each bucket, and the exceptions to that.

        Only edits and batches that came out of turn make exceptions.
        """
        is_delivered = np.zeros(len(self.indices), bool)
        is_delivered[delivered] = True
        prefixes, exceptions = [], [NO_INDICES]
        for part in self.stored.split(self.indices):
            flags = is_delivered[part]
            prefixes.append(int(np.append(0, np.where(flags, 1, -1).cumsum()).argmax()))
            flags[: prefixes[-1]] ^= True
            exceptions.append(part[flags])
        return np.array(prefixes, np.int64), np.concatenate(exceptions)

    def expand(self, prefixes: Integers, exceptions: Integers) -> Integers:
        """Return the samples that `compress` was given, in the order of their indices."""
        is_delivered = np.zeros(len(self.indices), bool)
        for part, prefix in zip(self.stored.split(self.indices), prefixes, strict=True):
            is_delivered[part[:prefix]] = True
        is_delivered[exceptions] ^= True
        return np.flatnonzero(is_delivered)
