"""The order of `BlockShuffleSampler` in which all ranks read the same blocks."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .._plan.batchers import EpochSpec, RandomAccessBatcher
from .._plan.orders.base import Order, draw_seed
from .._plan.orders.permutations import ComputedOrder, SeededShuffleOrder
from .._tree.block_stores import stores_in
from .._tree.blocks import OpenBlocks, blocks_of
from .._types import ALL_BLOCKS, NEARBY_BLOCKS, Array, Integers
from .._util.recent import recent
from .._util.rng import mix, set_state, state_of

_KEPT_OPEN = 8


class BlockOrder(Order):
    """An order that is a function of one seed and of a dataset's blocks."""

    is_local = True

    def __init__(
        self, dataset: Any, blocks_open: int, generator: torch.Generator | None, seed: int | None
    ) -> None:
        self.dataset = dataset
        sizes, self._members = blocks_of(dataset)
        self._sizes = sizes[sizes > 0]
        self._length = self.stored_length = int(self._sizes.sum())
        self._blocks_open, self._generator, self._seed = blocks_open, generator, seed
        self._generator_state: Any = None
        """The state of the user's generator just after the seed was drawn."""
        self._ranks: Integers | None = None
        self._opened: dict[bytes | None, OpenBlocks] = {}

    def _drawn_seed(self) -> int:
        """Draw the seed, or put the generator where a saved one left it. Call this only once."""
        is_own = self._generator not in (None, torch.default_generator)
        if self._seed is None:
            self._seed = draw_seed(self._generator)
            self._generator_state = state_of(self._generator) if is_own else None
        elif is_own and self._generator_state is not None:
            set_state(self._generator, self._generator_state)
        return self._seed

    def _draws_nothing(self) -> bool:
        return self._seed is not None and self._generator_state is None

    def _indices_of(self, rows: Integers) -> Integers:
        return rows if self._members is None else self._members[rows]

    def _rows_of(self, indices: Integers) -> Integers:
        if self._members is None:
            return indices
        self._ranks = self._members.argsort() if self._ranks is None else self._ranks
        return self._ranks[indices]

    def _open(self, line: BlockLine, blocks: Integers | None) -> OpenBlocks:
        """Return these blocks of the line, or all, as the same object for a while."""

        def make() -> OpenBlocks:
            numbers = np.arange(len(self._sizes)) if blocks is None else np.unique(blocks)
            return OpenBlocks(*line.rows_of_blocks(numbers), self._members)

        return recent(self._opened, None if blocks is None else blocks.tobytes(), make, _KEPT_OPEN)

    def _fingerprint(self) -> list[int]:
        return [self._blocks_open, self._checksum]

    @functools.cached_property
    def _checksum(self) -> int:
        return zlib.crc32(self._sizes.astype("<i8").tobytes())

    def length(self) -> int:
        return self._length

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


class BlockLine:
    """The blocks in a random order, end to end. A *place* counts through their rows."""

    def __init__(self, sizes: Integers, seed: int) -> None:
        order = self._order_of(sizes, seed)
        self._seed, self._starts = seed, np.cumsum(sizes) - sizes
        self._lined_up = np.concatenate([[0], np.cumsum(sizes[order])])
        self._shifts = self._starts[order] - self._lined_up[:-1]
        self._shifts_back = -self._shifts[order.argsort()]

    def _order_of(self, sizes: Integers, seed: int) -> Integers:
        return SeededShuffleOrder(len(sizes), seed).keys(0, len(sizes))

    @property
    def edges(self) -> Integers:
        """The place at which each block begins, and at which the last ends."""
        return self._lined_up

    def blocks_at(self, places: Integers) -> Integers:
        return self._lined_up.searchsorted(places, "right") - 1

    def rows_of_blocks(self, blocks: Integers) -> tuple[Integers, Integers]:
        """Return the first row and the size of each of these blocks."""
        starts = self._lined_up[blocks]
        return starts + self._shifts[blocks], self._lined_up[blocks + 1] - starts

    def rows_in(self, places: Integers) -> Integers:
        rows: Integers = places + self._shifts[self.blocks_at(places)]
        return rows

    def places_of(self, rows: Integers) -> Integers:
        places: Integers = rows + self._shifts_back[self._starts.searchsorted(rows, "right") - 1]
        return places


class _Windows(BlockLine):
    """A line of blocks that is cut into windows, which are shuffled within."""

    def __init__(self, sizes: Integers, blocks_open: int, seed: int) -> None:
        super().__init__(sizes, seed)
        # Equal counts, so that no last window is left with one block to mix.
        count = -(-len(sizes) // blocks_open)
        self._edges = self._lined_up[np.arange(count + 1) * len(sizes) // count]

    def rows_at(self, positions: Integers) -> Integers:
        return self.rows_in(self._shuffled(positions, SeededShuffleOrder.at))

    def positions_of(self, rows: Integers) -> Integers:
        return self._shuffled(self.places_of(rows), SeededShuffleOrder.positions_of)

    def blocks_around(self, first: int, last: int, more: int) -> Integers:
        """Return the blocks of the windows between two positions, and of `more` on each side."""
        begin, end = self._edges.searchsorted([first, last], "right").tolist()
        places = self._edges[[max(0, begin - 1 - more), min(end + more, len(self._edges) - 1)]]
        return np.arange(*self._lined_up.searchsorted(places).tolist())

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


class BlockShuffleOrder(BlockOrder, ComputedOrder):
    """A shuffle within windows of blocks. Saved states rely on the exact permutation."""

    kind = "block-shuffled"
    _windows: _Windows | None = None

    @property
    def is_drawn(self) -> bool:
        return self._windows is not None or self._draws_nothing()

    def _arranged(self) -> _Windows:
        if self._windows is None:
            self._windows = _Windows(self._sizes, self._blocks_open, self._drawn_seed())
        return self._windows

    def at(self, positions: Integers) -> Integers:
        rows = self._arranged().rows_at(positions) if len(positions) else positions
        return self._indices_of(rows)

    def positions_of(self, indices: Integers) -> Integers:
        return self._arranged().positions_of(self._rows_of(indices)) if len(indices) else indices

    def open_blocks(self, first: int, last: int, reach: int) -> OpenBlocks:
        windows = self._arranged()
        blocks = None if reach == ALL_BLOCKS else windows.blocks_around(first, last, reach)
        return self._open(windows, blocks)


class BlockShuffleBatcher(RandomAccessBatcher):
    """A batcher that keeps to the open blocks if reading any other would fetch it."""

    order: BlockShuffleOrder

    def __init__(self, order: BlockShuffleOrder, spec: EpochSpec) -> None:
        super().__init__(order, spec)
        self.max_reach = NEARBY_BLOCKS if stores_in(self.dataset) else None

    def open_blocks(self, start: int, positions: range | Integers, reach: int) -> OpenBlocks:
        return self.order.open_blocks(int(positions[0]), int(positions[-1]), reach)
