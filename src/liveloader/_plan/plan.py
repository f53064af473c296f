"""The conversion of a batcher's batches to tasks, with seeds, spares, negatives and edits."""

from __future__ import annotations

import sys
from collections.abc import Mapping

import numpy as np

from .._negatives.block_pools import BlockPools
from .._negatives.pool import NegativePool
from .._tree.block_stores import stores_in
from .._types import (
    ALL_BLOCKS,
    MAX_WIDENINGS,
    OPEN_BLOCKS,
    Cursor,
    Integers,
    Keys,
    NegativeCandidates,
    Task,
)
from .._util.keys import as_indices
from .batchers import MAX_HOLES, Batcher, picked
from .orders.base import SPARES
from .read_ahead import ReadAhead
from .settings import TaskOptions

_SPARE_NEGATIVES = 8


class Plan:
    """The tasks of one epoch, under the settings and edits of the moment."""

    def __init__(self, batcher: Batcher) -> None:
        self.batcher, self.order = batcher, batcher.order
        self.settings, self.rank = batcher.settings, batcher.rank
        self.seed, self.seeded, self.options = 0, False, TaskOptions()
        self.pool: NegativePool | BlockPools | None = None
        """The rows that negatives are drawn from, as of the last `follow`."""
        self.dataset_epochs: Mapping[int, int] | None = None
        stores = stores_in(batcher.dataset)
        self._read_ahead = ReadAhead(batcher, stores) if stores else None

    def basis(self) -> object:
        """Return a value that changes whenever every task cut so far may be out of date."""
        return self.order.basis(), self._current_pool()

    def _current_pool(self) -> NegativePool | BlockPools | None:
        if (negatives := self.options.negatives) is None:
            return None
        if negatives.is_own and self.batcher.max_reach is not None:
            return negatives.by_block.current(self.settings.edits)
        return negatives.current(self.settings.edits)

    def stop(self) -> None:
        """Stop fetching the blocks of later tasks."""
        if self._read_ahead is not None:
            self._read_ahead.withdraw()

    def most_ahead(self) -> int:
        """Return how many tasks may run ahead of the cursor and still find their blocks cached."""
        if self._read_ahead is None:
            return sys.maxsize
        return self._read_ahead.block_rows // max(1, self.settings.batch_size)

    def follow(self, cursor: Cursor) -> None:
        """Plan from the labels, weights and exclusions of the moment."""
        self.batcher.follow(cursor, self.seed, self.options.pad_last)
        self.pool = self._current_pool()

    def cut(self, start: int, cursor: Cursor) -> Task | None:
        """Return the task that begins at `start` and repeats nothing, or None at the end."""
        options, edits = self.options, self.settings.edits
        substitutes, by_block = options.on_error == "substitute", self.batcher.max_reach is not None
        spares = self.batcher.spares(start, SPARES) if substitutes and not by_block else ()
        cut = self.batcher.cut(start, cursor, options.pad_last)
        if self._read_ahead is not None:
            self._read_ahead.follow(start, None if cut is None else cut[0][1], cursor)
        if cut is None:
            return None
        (positions, keys, stop), pad_to, is_filler, step_size = cut
        if substitutes and by_block:
            spares = self.batcher.open_blocks(start, positions, OPEN_BLOCKS).spread(SPARES)
        if len(spares) and edits.excludes_any():
            spares = picked(spares, np.flatnonzero(self.batcher.are_included(spares)))
        task = Task(
            start,
            stop,
            positions,
            keys,
            self.seed,
            self.seeded,
            pad_to,
            spares,
            self.settings.epoch_stamp,
            group_size=self.batcher.group_size if len(spares) else 0,
            source_ends=self.batcher.substitutes_within if len(spares) else (),
            rank=self.rank.number,
            is_filler=is_filler,
            step_size=step_size,
            dataset_epochs=self.dataset_epochs,
            pad_lengths=self.batcher.pad_lengths(start),
        )
        return task if self.pool is None and edits.is_empty() else self._completed(task)

    def _completed(self, task: Task) -> Task:
        """Return `task` with its negatives drawn and its edits attached."""
        if self.pool is not None:
            task = task._replace(negatives=self._negatives(task))
        return task if self.settings.edits.is_empty() else self.patched(task)

    def _negatives(self, task: Task) -> NegativeCandidates:
        """Draw from the nearest blocks in which every anchor has enough valid negatives."""
        positions, anchors = as_indices(task.positions), self._anchors(task)
        assert positions is not None
        if spares := len(task.spares):  # each needs its own, in case it becomes an anchor
            positions = np.append(positions, -1 - task.start * 256 - np.arange(spares))
        reach = widest = ALL_BLOCKS
        if isinstance(self.pool, BlockPools) and self.batcher.max_reach is not None:
            widest = self.batcher.max_reach
            reach = widest if task.widened[1] == MAX_WIDENINGS[1] else self._spares_reach(task)
        while True:
            pool = self.pool_of(task, reach)
            extra = 0 if self.options.on_error == "raise" else max(_SPARE_NEGATIVES, pool.count)
            drawn = pool.draw(self.seed, anchors, positions, extra * 4 ** task.widened[1])
            if reach == widest or drawn[:, pool.count - 1].min() >= 0:
                return NegativeCandidates(drawn, pool.count, (), reach)
            reach += 1

    def pool_of(self, task: Task, reach: int) -> NegativePool:
        """Return the rows from which a task's negatives are drawn."""
        assert self.pool is not None
        if isinstance(self.pool, BlockPools):
            return self.pool.of(self.batcher.open_blocks(task.start, task.positions, reach))
        return self.pool

    def _spares_reach(self, task: Task) -> int:
        """Return how far spares are sought: further, once more of the open blocks have failed."""
        return min(max(OPEN_BLOCKS, task.widened[0] - 1), self.batcher.max_reach or OPEN_BLOCKS)

    def widened(self, task: Task, *, samples: bool) -> Task:
        """Return `task` with four times the spare samples, or else the spare negatives."""
        task = task._replace(widened=(task.widened[0] + samples, task.widened[1] + (not samples)))
        if samples:
            count = SPARES * 4 ** task.widened[0]
            task = task._replace(spares=self._included_spares(task, count))
        return self._completed(task)

    def _spares(self, task: Task, count: int) -> Keys:
        if self.batcher.max_reach is None:
            return self.batcher.spares(task.start, count)
        reach = self._spares_reach(task)
        return self.batcher.open_blocks(task.start, task.positions, reach).spread(count)

    def _included_spares(self, task: Task, count: int) -> Keys:
        """Return about `count` keys that are not excluded, or all that there are."""
        asked, spares = count, self._spares(task, count)
        while self.settings.edits.excludes_any():
            places = np.flatnonzero(self.batcher.are_included(spares))
            if len(places) >= count or len(spares) < asked or asked > MAX_HOLES:
                return picked(spares, places[:: max(1, len(places) // count)])
            spares = self._spares(task, asked := asked * 4)
        return spares

    def patched(self, task: Task) -> Task:
        """Return `task` with the edits that its samples have now."""
        edits = self.settings.edits
        if task.negatives is not None and self.pool and self.pool.is_own:
            patches = edits.patches(task.negatives.indices.reshape(-1))
            task = task._replace(negatives=task.negatives._replace(patches=patches))
        patches = edits.patches(self._anchors(task))
        return task._replace(patches=patches) if patches or task.patches else task

    def indices_read(self, task: Task) -> Integers:
        """Return every index whose edits would change the task's batch."""
        if task.negatives is None or not (self.pool and self.pool.is_own):
            return self._anchors(task)
        return np.append(self._anchors(task), task.negatives.indices)

    def _anchors(self, task: Task) -> Integers:
        """Return the indices of a task's keys, followed by those of its spares."""
        indices = self.batcher.indices
        keys = indices(task.keys)
        return np.append(keys, indices(task.spares)) if len(task.spares) else keys

    def batches(self, cursor: Cursor) -> int:
        """Return the batches delivered and to come, or an upper bound where keys are unknown."""
        return self.batcher.count(cursor, self.seed)

    def is_over(self, cursor: Cursor) -> bool:
        """Say whether nothing is left. False if only reading a user's sampler early could tell."""
        try:
            may_be_over = self.batches(cursor) <= cursor.batches
        except TypeError:
            return False
        return may_be_over and (self.order.is_live or self.cut(cursor.position, cursor) is None)
