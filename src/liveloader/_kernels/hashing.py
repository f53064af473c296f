"""Random numbers as functions of a seed and a position."""

from __future__ import annotations

import numpy as np

from .jit import helper

_u = np.uint64
GOLDEN = _u(0x9E3779B97F4A7C15)
"""The increment that takes a stream's state to its next number."""


@helper
def mix(x: np.uint64) -> np.uint64:
    """Apply SplitMix64's finaliser."""
    x = (x ^ (x >> _u(30))) * _u(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> _u(27))) * _u(0x94D049BB133111EB)
    return x ^ (x >> _u(31))


@helper
def stream(seed: int, position: int) -> np.uint64:
    return mix(mix(_u(seed)) + _u(position) * GOLDEN)


@helper
def uniform(state: np.uint64) -> float:
    return float(np.int64(mix(state) >> _u(11))) * 2.0**-53
