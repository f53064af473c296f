"""The datasets within a tree that fetch their rows on demand, and the blocks that keys need."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._types import Integers
from .._util.keys import as_indices
from .nodes import Concat, Map, Node, Select, Zip
from .resolve import resolve_by_class


class BlockStore(ABC):
    """Rows that lie in blocks, of which a cache of limited size holds some."""

    cache: str
    """The cache's folder, which other stores may share."""
    limit: int
    """The size of the cache in bytes."""
    block_sizes: Integers
    """The rows of each block that has any."""
    block_bytes: Integers
    """The room that each block takes in the cache."""

    def register(self) -> None:
        _stores.add(self)

    @abstractmethod
    def blocks_of(self, rows: Integers) -> Integers:
        """Return the block of each row."""

    @abstractmethod
    def expect(self, reader: Hashable, blocks: Sequence[int]) -> None:
        """Begin to fetch the blocks that `reader` will read next, in place of its earlier ones."""

    @abstractmethod
    def check_room(self, count: int, remedy: str, stores: Sequence[Any] = ()) -> None:
        """Raise `ValueError` with the size needed, unless the cache holds any `count` blocks.

        They are its own, or those of a group from `by_cache`.
        """

    @abstractmethod
    def after_fork(self) -> None:
        """Let go of all that belongs to the parent process."""


class StoreInTree(NamedTuple):
    store: BlockStore
    rows_of: Callable[[Integers], Integers]
    """A function from the outermost dataset's indices to those rows of the store that they read."""


def stores_in(dataset: Any) -> list[StoreInTree]:
    """Return the stores behind a dataset's wrappers. This costs nothing in a program with none."""
    return list(_stores_in(resolve_by_class(dataset))) if _stores else []


def by_cache(stores: Iterable[BlockStore]) -> list[list[BlockStore]]:
    """Group the stores that share a cache. Each group's first has the limit that holds."""
    groups: dict[str, list[BlockStore]] = {}
    for store in sorted(dict.fromkeys(stores), key=lambda store: -store.limit):
        groups.setdefault(store.cache, []).append(store)
    return list(groups.values())


def _stores_in(node: Node) -> Iterator[StoreInTree]:
    if isinstance(store := getattr(node.dataset, "_on_demand", None), BlockStore):
        yield StoreInTree(store, _within(0, int(store.block_sizes.sum())))
    elif isinstance(node, Map | Zip):
        for child in node.children():
            yield from _stores_in(child)
    elif isinstance(node, Select):
        inner = list(_stores_in(node.child()))
        if inner and (picked := as_indices(node.indices)) is not None:
            yield from (_after(_picking(picked), each) for each in inner)
    elif isinstance(node, Concat):
        for child, start, stop in zip(node.children(), [0, *node.ends], node.ends, strict=False):
            yield from (_after(_within(start, stop), each) for each in _stores_in(child))


def _within(start: int, stop: int) -> Callable[[Integers], Integers]:
    return lambda indices: indices[(start <= indices) & (indices < stop)] - start


def _picking(picked: Integers) -> Callable[[Integers], Integers]:
    inside = _within(0, len(picked))
    return lambda indices: np.asarray(picked[inside(indices)])


def _after(first: Callable[[Integers], Integers], inner: StoreInTree) -> StoreInTree:
    return inner._replace(rows_of=lambda indices: inner.rows_of(first(indices)))


def ranks_on_machine() -> int:
    """Return the number of processes that `torchrun` or a trainer says it has started here."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(count)) if count.isdecimal() else 1


_stores: weakref.WeakSet[BlockStore] = weakref.WeakSet()


def _after_fork() -> None:
    for store in list(_stores):
        store.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
