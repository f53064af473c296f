"""The permutations of all indices: sequential, torch's shuffle and the seeded shuffle."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ..._types import Array, Integers
from ..._util.rng import GOLDEN, mix, scramble
from .base import RandomAccessOrder, draw_seed


class SequentialOrder(RandomAccessOrder):
    kind = "sequential"
    is_local = True

    def keys(self, start: int, stop: int) -> Integers:
        return np.arange(start, min(stop, self._length), dtype=np.int64)

    def at(self, positions: Integers) -> Integers:
        return positions

    def positions_of(self, indices: Integers) -> Integers:
        return indices


class TorchShuffleOrder(RandomAccessOrder):
    """The permutation that torch's `RandomSampler` would yield, without a Python int for each."""

    kind = "shuffled"

    def __init__(self, length: int, generator: torch.Generator | None) -> None:
        super().__init__(length)
        self._generator = generator
        self._start: torch.Tensor | None = None
        self._keys: Integers | None = None
        self._inverse: Integers | None = None
        self._owes_draw = generator is not None
        self.is_pure = not self._owes_draw

    @property
    def is_drawn(self) -> bool:
        return self._keys is not None

    def keys(self, start: int, stop: int) -> Integers:
        keys = self._all()
        if stop > self._length and self._owes_draw:
            # Asked past its end, torch's sampler draws a second permutation and uses none of it.
            self._owes_draw = False
            self._permutation(self._generator)
        return keys[start:stop]

    def at(self, positions: Integers) -> Integers:
        return self._all()[positions]

    def positions_of(self, indices: Integers) -> Integers:
        if self._inverse is None:
            inverse = np.empty(self._length, np.int64)
            inverse[self._all()] = np.arange(self._length)
            self._inverse = inverse
        return self._inverse[indices]

    def save(self, position: int) -> Any:
        return self._start

    def restore(self, saved: Any, position: int) -> None:
        if saved is not None or position:
            device = "cpu" if self._generator is None else self._generator.device
            torch.Generator(device).set_state(saved)
        self._start = saved

    def _all(self) -> Integers:
        if self._keys is None:
            generator = self._generator or torch.Generator()
            if self._start is not None:
                generator.set_state(self._start)
            elif self._generator is None:
                generator.manual_seed(draw_seed(None))
            self._start = generator.get_state()
            self._keys = self._permutation(generator)
        return self._keys

    def _permutation(self, generator: torch.Generator | None) -> Integers:
        device = "cpu" if generator is None else generator.device
        # On the CPU the type makes no difference to the order, and half the bytes are quicker.
        dtype = torch.int32 if str(device) == "cpu" and self._length < 2**24 else torch.int64
        keys = torch.randperm(self._length, generator=generator, device=device, dtype=dtype)
        return keys.cpu().numpy().astype(np.int64, copy=False)


class ComputedOrder(RandomAccessOrder):
    """A permutation that is never held whole, but computed some thousands of keys at a time."""

    _CHUNK = 8192
    _chunk = (0, np.empty(0, np.int64))

    def keys(self, start: int, stop: int) -> Integers:
        stop = max(start, min(stop, self._length))
        first, keys = self._chunk
        if start < first or stop > first + len(keys):
            last = min(max(stop, start + self._CHUNK), self._length)
            first, keys = self._chunk = start, self.at(np.arange(start, last, dtype=np.int64))
        return keys[start - first : stop - first]


class SeededShuffleOrder(ComputedOrder):
    """A shuffle that is a function of its seed. Saved states rely on the exact permutation.

    A Feistel network permutes a rectangle just larger than the length, and is applied again to
    what falls outside. It is far from uniform on a few items, so those are sorted by a hash.
    """

    kind = "seeded"
    _SORTED_UP_TO = 4096
    _ROUNDS = 6

    def __init__(self, length: int, seed: int) -> None:
        super().__init__(length)
        self._round_keys = [mix(seed, number) for number in range(self._ROUNDS)]
        height = math.isqrt(max(0, length - 1)) + 1
        self._sides = (height, -(-length // height))
        self._sorted: Integers | None = None
        if length <= self._SORTED_UP_TO:
            hashes = self._hash(np.arange(length, dtype=np.uint64), 0)
            self._sorted = hashes.argsort(kind="stable").astype(np.int64)

    def at(self, positions: Integers) -> Integers:
        return self._walk(positions, 1) if self._sorted is None else self._sorted[positions]

    def positions_of(self, indices: Integers) -> Integers:
        return self._walk(indices, -1) if self._sorted is None else self._sorted.argsort()[indices]

    def _hash(self, values: Array, number: int) -> Array:
        hashes: Array = scramble(values * np.uint64(GOLDEN) + np.uint64(self._round_keys[number]))
        return hashes

    def _walk(self, values: Integers, direction: int) -> Integers:
        halves = list(np.divmod(values.view(np.uint64), np.uint64(self._sides[1])))
        for number in range(self._ROUNDS)[::direction]:
            changed, side = number % 2, np.uint64(self._sides[number % 2])
            other, choices = halves[1 - changed], self._sides[1 - changed]
            is_few = choices < len(values)  # then each is hashed once, and looked up
            hashes = self._hash(np.arange(choices, dtype=np.uint64) if is_few else other, number)
            shifts = (hashes >> 32) * side >> 32
            shifts = shifts if direction > 0 else side - shifts
            moved = halves[changed] + (shifts.take(other.view(np.int64)) if is_few else shifts)
            halves[changed] = np.minimum(moved, moved - side)  # modulo, without a division
        result: Integers = (halves[0] * np.uint64(self._sides[1]) + halves[1]).view(np.int64)
        if (outside := result >= self._length).any():
            result[outside] = self._walk(result[outside], direction)
        return result
