"""The sampler that shuffles within a few blocks of a dataset at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._plan.batchers import EpochSpec, RandomAccessBatcher
from .._plan.samplers import PlannedSampler
from .._tree.field_values import as_values
from .._tree.nodes import Concat, Map, Node, Select
from .._tree.resolve import resolve_by_class
from .._util.messages import whole_number
from .block_order import Blocks, BlockShuffleOrder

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

    def _blocks(self) -> Blocks:
        sizes, members = _blocks_of(resolve_by_class(self.dataset))
        return Blocks(sizes[sizes > 0], members)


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
