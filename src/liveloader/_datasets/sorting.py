"""Shuffling and grouping many documents by sorting keys of 64 bits.

Half of a key is a reversible hash of the document's number, and the other half a value that goes
with it. Shuffling the numbers and then looking up their values would miss the CPU's cache at every
document, and take several times as long for millions of them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._types import Array
from .._util.rng import mix

HALF, LOW_HALF = np.uint64(32), np.uint64(0xFFFFFFFF)
_FACTORS = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35
_CHUNK = 1 << 16


def chunks(count: int) -> Iterator[slice]:
    """Yield the parts in which to work through a long array, so that temporaries stay small."""
    return (slice(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK))


class ReversibleHash:
    """A seeded permutation of the numbers of 32 bits."""

    def __init__(self, seed: int) -> None:
        self._rounds = [(np.uint32(mix(seed, factor) % 2**32), factor) for factor in _FACTORS]

    def __call__(self, numbers: Array) -> Array:
        """Return the hashes of the lower 32 bits of `numbers`, as uint64."""
        values = numbers.astype(np.uint32)
        for key, factor in self._rounds:
            values ^= key
            values *= np.uint32(factor)
            values ^= values >> np.uint32(16)
        return values.astype(np.uint64)

    def undo(self, hashes: Array) -> Array:
        """Return the numbers whose hashes are the lower 32 bits of `hashes`."""
        values = hashes.astype(np.uint32)
        for key, factor in reversed(self._rounds):
            values ^= values >> np.uint32(16)
            values *= np.uint32(pow(factor, -1, 2**32))
            values ^= key
        return values


def sorted_keys(sizes: Array, hashed: ReversibleHash, *, by_size: bool) -> Array:
    """Return a key for each document that is not empty, with its size or else its hash on top."""
    keys, count = np.empty(np.count_nonzero(sizes), np.uint64), 0
    for part in chunks(len(sizes)):
        documents = np.flatnonzero(sizes[part]) + part.start
        hashes, values = hashed(documents), sizes[documents].astype(np.uint64) & LOW_HALF
        high, low = (values, hashes) if by_size else (hashes, values)
        keys[count : (count := count + len(documents))] = high << HALF | low
    keys.sort()
    return keys
