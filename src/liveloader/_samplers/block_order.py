"""The order of a sampler that shuffles within a few blocks of neighbouring rows at a time."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._plan.orders.base import draw_seed
from .._plan.orders.permutations import ComputedOrder, SeededShuffleOrder
from .._types import Array, Integers
from .._util.rng import mix, set_state, state_of


class Blocks(NamedTuple):
    sizes: Integers
    members: Integers | None = None
    """The dataset's indices, block after block, or None if they are in that order already."""


class _Windows:
    """The blocks in a random order, end to end, and cut into windows that are shuffled within."""

    def __init__(self, sizes: Integers, blocks_open: int, seed: int) -> None:
        order = SeededShuffleOrder(len(sizes), seed).keys(0, len(sizes))
        self._seed, self._starts = seed, np.cumsum(sizes) - sizes
        self._lined_up = np.concatenate([[0], np.cumsum(sizes[order])])
        self._shifts = self._starts[order] - self._lined_up[:-1]
        self._shifts_back = -self._shifts[order.argsort()]
        # Equal counts, so that no last window is left with one block to mix.
        count = -(-len(sizes) // blocks_open)
        self._edges = self._lined_up[np.arange(count + 1) * len(sizes) // count]

    def rows_at(self, positions: Integers) -> Integers:
        places = self._shuffled(positions, SeededShuffleOrder.at)
        rows: Integers = places + self._shifts[self._lined_up.searchsorted(places, "right") - 1]
        return rows

    def positions_of(self, rows: Integers) -> Integers:
        places = rows + self._shifts_back[self._starts.searchsorted(rows, "right") - 1]
        return self._shuffled(places, SeededShuffleOrder.positions_of)

    def _shuffled(
        self, values: Integers, permute: Callable[[SeededShuffleOrder, Integers], Integers]
    ) -> Integers:
        result = np.empty_like(values)
        for window, inside in _groups(self._edges.searchsorted(values, "right") - 1):
            start, stop = self._edges[window : window + 2].tolist()
            permutation = SeededShuffleOrder(stop - start, mix(self._seed, window))
            result[inside] = start + permute(permutation, values[inside] - start)
        return result


def _groups(codes: Integers) -> Iterator[tuple[int, Array]]:
    order = codes.argsort(kind="stable")
    distinct, firsts = np.unique(codes[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)


class BlockShuffleOrder(ComputedOrder):
    """A shuffle that is a function of its seed and the blocks. Saved states rely on it."""

    kind = "block-shuffled"

    def __init__(self, sampler: Any, seed: int | None) -> None:
        self._sizes, self._members = sampler._blocks()
        super().__init__(int(self._sizes.sum()))
        self._blocks_open, self._generator = sampler.blocks_open, sampler.generator
        self._seed = seed
        self._generator_state: Any = None
        """The state of the user's generator just after the seed was drawn."""
        self._windows: _Windows | None = None
        self._ranks: Integers | None = None

    def _arranged(self) -> _Windows:
        if self._windows is None:
            is_own = self._generator not in (None, torch.default_generator)
            if self._seed is None:
                self._seed = draw_seed(self._generator)
                self._generator_state = state_of(self._generator) if is_own else None
            elif is_own and self._generator_state is not None:
                set_state(self._generator, self._generator_state)
            self._windows = _Windows(self._sizes, self._blocks_open, self._seed)
        return self._windows

    def _fingerprint(self) -> list[int]:
        return [self._blocks_open, zlib.crc32(self._sizes.astype("<i8").tobytes())]

    def save(self, position: int) -> Any:
        blocks = self._fingerprint()
        return {"seed": self._seed, "generator": self._generator_state, "blocks": blocks}

    def restore(self, saved: Any, position: int) -> None:
        if saved is None:
            return
        if position and list(saved["blocks"]) != self._fingerprint():
            raise ValueError(
                "it was saved in the middle of an epoch over other blocks. Give the sampler the "
                f"same files, and blocks_open={saved['blocks'][0]}"
            )
        self._seed, self._generator_state = saved["seed"], saved["generator"]

    def at(self, positions: Integers) -> Integers:
        rows = self._arranged().rows_at(positions) if len(positions) else positions
        return rows if self._members is None else self._members[rows]

    def positions_of(self, indices: Integers) -> Integers:
        if self._members is not None:
            self._ranks = self._members.argsort() if self._ranks is None else self._ranks
            indices = self._ranks[indices]
        return self._arranged().positions_of(indices) if len(indices) else indices
