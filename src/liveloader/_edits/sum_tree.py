"""A tree of weights, which can be drawn from and changed in logarithmic time."""

from __future__ import annotations

import numpy as np

from .._types import Array, Integers
from .._util.rng import GOLDEN, mix, scramble

_WIDTH = 16
"""The number of children of a node. It is high because each level costs a few NumPy calls."""


class SumTree:
    """A tree whose sums are recomputed at each change, so that they depend on the weights alone."""

    def __init__(self, weights: Array) -> None:
        self._levels: list[Array] = []
        level = weights
        while not self._levels or len(level) > 1:
            nodes = np.zeros((-(-len(level) // _WIDTH), _WIDTH))
            nodes.reshape(-1)[: len(level)] = level
            self._levels.append(nodes)
            level = nodes.sum(axis=1)
        self.weights = self._levels[0].reshape(-1)[: len(weights)]

    def is_empty(self) -> bool:
        return not self._levels[-1].any()

    def set(self, indices: Integers, weights: Array) -> None:
        for nodes in self._levels:
            nodes.reshape(-1)[indices] = weights
            indices = indices // _WIDTH
            if len(indices) > len(nodes):
                indices = np.arange(len(nodes))
            weights = nodes.take(indices, axis=0).sum(axis=1)

    def draw(self, seed: int, positions: Integers) -> Integers:
        """Draw an index for each position, as a function of the position, seed and weights."""
        depth = len(self._levels)
        counters = positions * depth + np.arange(depth)[:, None]
        hashes = scramble(counters.view(np.uint64) * np.uint64(GOLDEN) + np.uint64(mix(seed)))
        indices = np.zeros(len(positions), np.int64)
        for nodes, uniform in zip(self._levels[::-1], (hashes >> 11) * 2.0**-53, strict=True):
            running = nodes.take(indices, axis=0).cumsum(axis=1)
            # Strictly below the total, so that rounding never picks a weight of zero.
            point = np.minimum(uniform * running[:, -1], np.nextafter(running[:, -1], 0))
            indices = indices * _WIDTH + (running > point[:, None]).argmax(axis=1)
        return indices
