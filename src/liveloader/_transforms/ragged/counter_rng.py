"""Random numbers as a function of a seed, a sample's position and a step's place."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ..._types import Array, Integers
from ..._util.rng import GOLDEN, mix, scramble
from .kernels import tables

_place_within = functools.cache(mix)


class CounterRNG(NamedTuple):
    streams: Array
    """The random stream of each image."""
    place: int = 0

    @classmethod
    def of(cls, seed: int, positions: Integers) -> CounterRNG:
        counters = positions.astype(np.uint64) * np.uint64(GOLDEN)
        return cls(scramble(counters + np.uint64(mix(seed, 7))))

    def part(self, number: int) -> CounterRNG:
        """Return an independent generator for one of the ops within an op."""
        return CounterRNG(self.streams, _place_within(self.place, number))

    def uniform(self, rows: Integers, count: int) -> Array:
        """Return `[count, rows]` numbers from 0 up to 1. Another call gives the same ones."""
        numbers = np.empty((count, len(rows)))
        tables().fill_uniform(self.streams, rows, self.place, numbers)
        return numbers


def between(uniforms: Array, bounds: tuple[float, float]) -> Array:
    return bounds[0] + uniforms * (bounds[1] - bounds[0])


def below(uniforms: Array, limit: int | Integers) -> Integers:
    return (uniforms * limit).astype(np.int64)


def pick(uniforms: Array, options: tuple[int, ...]) -> Integers:
    return np.take(options, below(uniforms, len(options)))


def normal(first: Array, second: Array) -> Array:
    """Return normal numbers from two arrays of uniform ones, by the Box-Muller transform."""
    values: Array = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
    return values
