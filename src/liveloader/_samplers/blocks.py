"""The sampler that shuffles within a few blocks of a dataset at a time, and its order."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .._plan.batchers import EpochSpec, RandomAccessBatcher
from .._plan.orders.base import draw_seed
from .._plan.orders.permutations import ComputedOrder, SeededShuffleOrder
from .._plan.samplers import PlannedSampler
from .._tree.field_values import as_values
from .._tree.nodes import Concat, Map, Node, Select
from .._tree.resolve import resolve_by_class
from .._types import Array, Integers
from .._util.messages import whole_number
from .._util.rng import mix, set_state, state_of

_PLAIN_BLOCK = 4096
"""The rows of a block, for a dataset that does not say how it is stored."""
_LISTED = 8192


class BlockShuffleSampler(PlannedSampler):
    """A sampler of each row once, a few blocks at a time, for data beyond memory or far away.

    The blocks come in a random order, and the rows of those that are open are shuffled together. A
    block is a file of a `FileDataset`, or about 32 MiB of a large one.

    Args:
        dataset: A `FileDataset`, also within `TransformedDataset`, `Subset` and `ConcatDataset`.
            Any other is cut into blocks of 4,096 samples.
        blocks_open: The most that are begun and unfinished at once. More mix better.
        generator: Gives each epoch's seed, in place of torch's global generator.
    """

    def __init__(
        self, dataset: Any, *, blocks_open: int = 8, generator: torch.Generator | None = None
    ) -> None:
        if not hasattr(dataset, "__len__"):
            raise TypeError(f"dataset needs a length, which a {type(dataset).__name__} lacks")
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(f"generator should be a torch.Generator or None, but got {generator!r}")
        self.dataset, self.generator = dataset, generator
        self.blocks_open = whole_number("blocks_open", blocks_open)
        self._running: _Pass | None = None
        self._loaded: _Pass | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        running = self._running = self._loaded or _Pass(BlockShuffleOrder(self, None), 0)
        self._loaded = None
        while keys := running.order.keys(running.position, running.position + _LISTED).tolist():
            for key in keys:
                running.position += 1
                yield key

    def state_dict(self) -> dict[str, Any]:
        """Return the position, for loaders such as torchdata's. liveloader's saves it itself."""
        running = self._loaded or self._running
        if running is None or running.position == running.order.length():
            return {"position": 0, "order": None}
        return {"position": running.position, "order": running.order.save(running.position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on after the last index that had been given."""
        order = BlockShuffleOrder(self, None)
        order.restore(state["order"], state["position"])
        self._running = None
        self._loaded = None if state["order"] is None else _Pass(order, state["position"])

    def _batcher(self, spec: EpochSpec) -> RandomAccessBatcher:
        return RandomAccessBatcher(BlockShuffleOrder(self, spec.seed), spec)


class _Pass:
    def __init__(self, order: BlockShuffleOrder, position: int) -> None:
        self.order, self.position = order, position


def _blocks_of(node: Node) -> Blocks:
    length, own_sizes = len(node.dataset), getattr(type(node.dataset), "_block_sizes", None)
    if own_sizes or isinstance(node, Map):
        blocks = Blocks(own_sizes(node.dataset)) if own_sizes else _blocks_of(node.child())
        if blocks.sizes.sum() == length:  # a subclass may have changed the length
            return blocks
    elif isinstance(node, Select) and length:
        sizes, members = _blocks_of(node.child())
        block_of = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        if members is not None:
            block_of[members] = block_of.copy()
        picked = block_of[as_values(node.indices)]
        return Blocks(np.bincount(picked), picked.argsort(kind="stable"))
    elif isinstance(node, Concat):
        parts = [_blocks_of(part) for part in node.children()]
        sizes = np.concatenate([part.sizes for part in parts])
        if all(part.members is None for part in parts):
            return Blocks(sizes)
        inner = [np.arange(p.sizes.sum()) if p.members is None else p.members for p in parts]
        starts = [0, *node.ends]
        return Blocks(sizes, np.concatenate([m + s for m, s in zip(inner, starts, strict=False)]))
    return Blocks(np.array([_PLAIN_BLOCK] * (length // _PLAIN_BLOCK) + [length % _PLAIN_BLOCK]))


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

    def __init__(self, sampler: BlockShuffleSampler, seed: int | None) -> None:
        sizes, self._members = _blocks_of(resolve_by_class(sampler.dataset))
        self._sizes = sizes[sizes > 0]
        super().__init__(int(self._sizes.sum()))
        self._blocks_open, self._generator = sampler.blocks_open, sampler.generator
        self._seed = seed
        self._generator_state: Any = None
        """The state of the user's generator just after the seed was drawn."""
        self._windows: _Windows | None = None
        self._ranks: Integers | None = None

    @property
    def is_drawn(self) -> bool:
        return self._windows is not None or (self._seed is not None and self._generator is None)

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
