"""Telling the datasets that fetch on demand which blocks an epoch will read next."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .._compat.frames import warn_caller
from .._tree.block_stores import BlockStore, StoreInTree, by_cache, ranks_on_machine
from .._types import Cursor, Integers, Keys
from .._util.keys import as_indices
from .._util.sizes import spell_size
from .batchers import Batcher

_SAMPLED_KEYS = 64
"""The keys that are looked up at each place, which are enough to meet the blocks open there."""
_KEYS_PER_BLOCK = 8
"""A block that none of this many keys for each open one has read is taken to be finished."""
_MAX_PLACES = 128
_LEAST_AHEAD = 16
"""The blocks to fetch beyond the open ones, which keeps the connections busy."""
_JUDGED_KEYS = 32


class _Forecast:
    """The reader that stores know an epoch by. It outlives one that was left early.

    The blocks of such an epoch, or of one that pauses for validation, would keep other loaders
    from fetching ahead. So those withdraw it, and it is told again if its epoch goes on.
    """

    def __init__(self, stores: Sequence[StoreInTree]) -> None:
        self._stores = weakref.WeakSet(each.store for each in stores)
        self._position: int | None = None

    def renew(self, position: int) -> bool:
        """Note that the epoch has reached `position`. Return whether the forecast still stood."""
        stood = self in _forecasts
        if position != self._position:
            # Loaders that take turns each miss one batch of every other.
            allowed = 0 if self._position is None else 2 * len(_forecasts)
            for other, missed in _forecasts.copy().items():
                if other is not self:
                    _forecasts[other] = missed + 1
                    if missed >= allowed:
                        other.withdraw()
        self._position, _forecasts[self] = position, 0
        return stood

    def withdraw(self) -> None:
        for store in list(self._stores):
            store.expect(self, ())
        _forecasts.pop(self, None)


_forecasts: dict[_Forecast, int] = {}
"""Those that stand, each with the batches that other epochs have delivered since its last."""


class ReadAhead:
    """A forecast of one epoch's blocks. It is a guess, and a wrong one costs only time.

    An order that can be looked ahead is sampled at evenly spaced places. Of any other, only the
    tasks that have been cut are known.
    """

    def __init__(self, batcher: Batcher, stores: Sequence[StoreInTree]) -> None:
        self._batcher, self._stores, self._forecast = batcher, stores, _Forecast(stores)
        sizes = np.concatenate([each.store.block_sizes for each in stores])
        small = int(np.percentile(sizes, 25)) if len(sizes) else 0
        self.block_rows = small
        """The rows of a smallish block."""
        self._spacing = max(1, small // 2) * batcher.rank.world_size
        self._sampled: dict[int, list[list[int]]] = {}
        """Each store's blocks, by the place at which they are read."""
        self._told: object = None
        self._key_count, self._uses = 0, [dict[int, tuple[int, int]]() for _ in stores]
        """For each store's open blocks, the latest task to read it and the keys cut by then."""
        self._first_position: int | None = None
        self._can_peek = False
        self._first_keys: list[Integers] | None = None if batcher.order.is_local else []

    def follow(self, start: int, keys: Keys | None, cursor: Cursor) -> None:
        """Take note of the task that was cut at `start`, whose `keys` are None at the end."""
        if keys is None:  # the tasks in flight hold what they still need
            self.withdraw()
            return
        if not self._forecast.renew(cursor.position):
            self._told = None
        if self._first_position is None:
            self._first_position = cursor.position
            self._space_places(cursor)
        if self._first_keys is not None:
            self._judge_locality(keys)
        opened, place = self._open_blocks(start, keys, cursor), start // self._spacing + 1
        # Nothing is fetched that would compete with the blocks of the first batch.
        looks_ahead = self._can_peek and cursor.position != self._first_position
        if self._told != (told := (opened, place, looks_ahead)):
            self._told = told
            self._sampled = {at: own for at, own in self._sampled.items() if at >= place}
            later = self._places_from(place, cursor) if looks_ahead else ()
            self._tell(itertools.chain([opened], later))

    def withdraw(self) -> None:
        """Begin no further download, until the next task is cut."""
        self._forecast.withdraw()

    def _open_blocks(self, start: int, keys: Keys, cursor: Cursor) -> list[list[int]]:
        """Return each store's blocks that undelivered tasks read, or that the latest keys did."""
        self._key_count += len(keys)
        since = self._key_count - _KEYS_PER_BLOCK * max(8, sum(map(len, self._uses)))
        for uses, blocks in zip(self._uses, self._blocks_of(keys), strict=True):
            uses.update(dict.fromkeys(blocks, (start, self._key_count)))
            for block, (position, count) in list(uses.items()):
                if position < cursor.position and count <= since:
                    del uses[block]
        return list(map(list, self._uses))

    def _space_places(self, cursor: Cursor) -> None:
        """Space the places so that a few fall within the rows of each window of open blocks."""
        self._can_peek = self._batcher.peek(cursor.position, cursor) is not None
        if self._can_peek:
            blocks = sum(map(len, self._blocks_of(self._keys_at(cursor.position, cursor))))
            self._spacing *= max(1, blocks // 2)

    def _places_from(self, first: int, cursor: Cursor) -> Iterator[list[list[int]]]:
        for place in range(first, first + _MAX_PLACES):
            if place not in self._sampled:
                if not len(keys := self._keys_at(place * self._spacing, cursor)):
                    return
                self._sampled[place] = self._blocks_of(keys)
            yield self._sampled[place]

    def _keys_at(self, position: int, cursor: Cursor) -> Integers:
        parts, world_size = [np.empty(0, np.int64)], self._batcher.rank.world_size
        wanted = min(_SAMPLED_KEYS, self._spacing // world_size)
        while sum(map(len, parts)) < wanted:
            if (keys := self._batcher.peek(position, cursor)) is None or not len(keys):
                break
            parts.append(np.asarray(keys))
            position += len(keys) * world_size
        return np.concatenate(parts)

    def _blocks_of(self, keys: Keys) -> list[list[int]]:
        """Return each store's blocks for these keys, in the order of their first use."""
        if (indices := as_indices(keys)) is None:
            return [[] for _ in self._stores]
        return [
            list(dict.fromkeys(store.blocks_of(rows_of(indices)).tolist()))
            for store, rows_of in self._stores
        ]

    def _tell(self, places: Iterable[list[list[int]]]) -> None:
        """Have the stores expect the blocks of as many places as fit this rank's share."""
        stores = [each.store for each in self._stores]
        expected: dict[BlockStore, dict[int, None]] = {store: {} for store in stores}
        limit, sharers = min(store.limit for store in stores), ranks_on_machine()
        size = count = most = 0
        for place in places:
            for store, blocks in zip(stores, place, strict=True):
                for block in blocks:
                    if block not in expected[store]:
                        size, count = size + store.block_bytes[block], count + 1
                        if size <= (limit // sharers if most else limit):
                            expected[store][block] = None
            most = most or count + max(count, _LEAST_AHEAD)
            if count >= most or size > limit // sharers:
                break
        for store, own in expected.items():
            store.expect(self._forecast, list(own))

    def _judge_locality(self, keys: Keys) -> None:
        """Warn if the first keys are spread over blocks that the cache cannot hold together."""
        assert self._first_keys is not None
        indices = as_indices(keys)
        self._first_keys.append(np.empty(0, np.int64) if indices is None else indices)
        if (
            len(indices := np.concatenate(self._first_keys)) < _JUDGED_KEYS
            and len(self._first_keys) < _JUDGED_KEYS
        ):
            return
        self._first_keys = None
        read = [(store, store.blocks_of(rows_of(indices))) for store, rows_of in self._stores]
        for stores in by_cache(store for store, _ in read):
            own = [(store, blocks) for store, blocks in read if store.cache == stores[0].cache]
            met = {(store, block) for store, blocks in own for block in blocks.tolist()}
            sizes = np.concatenate([store.block_sizes for store in stores])
            draws = sum(len(blocks) for _, blocks in own)
            if_shuffled = (1 - (1 - sizes / max(1, sizes.sum())) ** draws).sum()
            orders = [blocks for _, blocks in own] + [indices] * (len(stores) > 1)
            goes_back = any((np.diff(order) < 0).any() for order in orders)
            total, limit = sum(int(store.block_bytes.sum()) for store in stores), stores[0].limit
            if len(met) >= 0.7 * if_shuffled and goes_back and total > limit:
                warn_caller(
                    f"This loader reads rows from all over {spell_size(total)} of files, and "
                    f"cache_size holds {spell_size(limit)}, so it will fetch the same blocks "
                    "again and again. Pass sampler=BlockShuffleSampler(dataset) in place of a full "
                    "shuffle, or raise cache_size."
                )
