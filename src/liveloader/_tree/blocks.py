"""The blocks in which a dataset is stored, and the rows of those that are open."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._types import Integers
from .field_values import as_values, spans
from .nodes import Concat, Map, Node, Select
from .resolve import resolve_by_class

_PLAIN_BLOCK = 4096
"""The rows of a block, for a dataset that does not say how it is stored."""


class Blocks(NamedTuple):
    sizes: Integers
    members: Integers | None = None
    """The dataset's indices, block after block, or None if they are in that order already."""


def blocks_of(dataset: Any) -> Blocks:
    """Return a dataset's blocks, of which some may be empty. Saved states rely on them."""
    return _blocks_of(resolve_by_class(dataset))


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


class OpenBlocks:
    """The rows of a few blocks, numbered from 0 in the order of their indices."""

    def __init__(self, starts: Integers, sizes: Integers, members: Integers | None) -> None:
        """`starts` count through the rows block after block, as `members` does."""
        if members is not None:
            starts = members[spans(starts, sizes)]
            sizes = np.ones_like(starts)
        order = starts.argsort()
        self._starts, self._sizes = starts[order], sizes[order]
        self._firsts = np.cumsum(self._sizes) - self._sizes
        self.length = int(sizes.sum())

    def indices(self) -> Integers:
        return spans(self._starts, self._sizes)

    def at(self, numbers: Integers) -> Integers:
        """Return the dataset's index for each of these numbers."""
        runs = self._firsts.searchsorted(numbers, "right") - 1
        indices: Integers = self._starts[runs] + numbers - self._firsts[runs]
        return indices

    def numbers_of(self, indices: Integers) -> Integers:
        """Return the number of each of the dataset's indices, or -1 if it is in another block."""
        runs = self._starts.searchsorted(indices, "right") - 1
        within = indices - self._starts[runs]
        return np.where((runs >= 0) & (within < self._sizes[runs]), self._firsts[runs] + within, -1)

    def spread(self, count: int) -> Integers:
        """Return about `count` indices from all over the blocks."""
        return self.at(np.arange(0, self.length, max(1, self.length // count), dtype=np.int64))
