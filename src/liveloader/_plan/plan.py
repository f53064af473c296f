"""Cutting an order into tasks."""

from __future__ import annotations

import itertools
from typing import Any, TypeAlias

import numpy as np

from .._types import (
    Array,
    Cursor,
    Integers,
    Keys,
    LiveSettings,
    NegativeCandidates,
    NegativePool,
    OnError,
    Task,
)
from .._util.keys import as_indices
from .._util.messages import name_keys
from .holes import Holes
from .orders.identity import IdentityOrder
from .orders.live import LiveOrder
from .orders.permutations import MAX_COUNTED, SPARES, Order, RandomAccessOrder
from .orders.sampler import EMPTY_GROUP, BatchSamplerOrder
from .sharding import Rank, Shard

Cut: TypeAlias = tuple[range | Integers, Keys, int]
"""Positions, their keys, and the position after them."""
_LOOKED_UP = 4096
"""From a step of this many samples on, it is quicker to look up one rank's keys alone."""
_SPARE_NEGATIVES = 8
_MAX_HOLES = 10_000_000
"""The excluded keys in a row after which a foreign sampler is taken to give no other."""


class Plan:
    """The tasks of one epoch, under the settings and edits of the moment."""

    def __init__(self, order: Order, settings: LiveSettings, dataset: Any, rank: Rank) -> None:
        self.order, self.settings, self._dataset, self.rank = order, settings, dataset, rank
        self.seed = 0
        self.seeded = self.pad_last = False
        self.on_error: OnError = "raise"
        self.max_errors = 0
        self.pool: NegativePool | None = None
        """Of negatives, as of the last `follow`."""
        self._live = order if isinstance(order, LiveOrder) else None
        self._edits_reach_negatives = False
        self._holes: Holes | None = None
        self._upcoming: tuple[object, int, Integers] | None = None
        """The indices from a position on, after what they were drawn from and that position."""

    def basis(self) -> object:
        """Equal to an earlier result, unless every task that was cut since may be out of date."""
        live, negatives = self._live, self.settings.negatives
        return live and live.basis(), negatives and negatives()

    def follow(self, cursor: Cursor) -> None:
        """Plan from the labels, weights and exclusions of the moment."""
        if self._live is not None:
            self._live.follow(cursor, self.seed)
        negatives = self.settings.negatives
        self.pool = None if negatives is None else negatives()
        self._edits_reach_negatives = negatives is not None and negatives.is_own

    def cut(self, start: int, cursor: Cursor) -> Task | None:
        """The task that begins at `start` and repeats nothing delivered, or None at the end."""
        spares = self.order.spares(SPARES) if self.on_error == "substitute" else ()
        settings = self.settings
        # Another thread may have changed the size since the batches were arranged.
        size = self.order.batch_size if type(self.order) is IdentityOrder else settings.batch_size
        pad_to, is_filler, step_size = size if self.pad_last else 0, False, 0
        if type(self.order) is BatchSamplerOrder:
            cut = self._group(self.order, start, cursor)
        elif self.rank.world_size == 1:
            cut = self._step(start, size, cursor)
        elif sharded := self._sharded(start, size, pad_to, cursor):
            cut, share = sharded
            pad_to = max(pad_to, share.pad_to * (share.pad_to > len(share.places)))
            is_filler, step_size = share.is_filler, share.step_size
        else:
            cut = None
        if cut is None:
            return None
        positions, keys, stop = cut
        if len(spares) and settings.edits.excludes_any():
            spares = _picked(spares, np.flatnonzero(self._are_wanted(spares)))
        task = Task(
            start,
            stop,
            positions,
            keys,
            self.seed,
            self.seeded,
            pad_to,
            spares,
            settings.epoch_stamp,
            rank=self.rank.number,
            is_filler=is_filler,
            step_size=step_size,
        )
        if len(spares) and type(self.order) is IdentityOrder:
            task = task._replace(group_size=self.order.group_size)
        if self.pool is not None:
            task = task._replace(negatives=self._negatives(task, self.pool))
        return task if settings.edits.is_empty() else self.patched(task)

    def _step(self, start: int, size: int, cursor: Cursor) -> Cut | None:
        positions: range | Integers
        if cursor.ahead or self._has_holes():
            positions, keys = self._close_up(start, size, cursor)
        else:
            keys = self.order.keys(start, start + size)
            positions = range(start, start + len(keys))
        if len(keys) < (size if self.settings.drop_last else 1):
            return None
        return positions, keys, int(positions[-1]) + 1

    def _sharded(
        self, start: int, size: int, pad_to: int, cursor: Cursor
    ) -> tuple[Cut, Shard] | None:
        """This rank's share of a step of all ranks."""
        order, whole = self.order, size * self.rank.world_size
        if not isinstance(order, RandomAccessOrder) or cursor.ahead or whole < _LOOKED_UP:
            if (step := self._step(start, whole, cursor)) is None:
                return None
            share = self.rank.share(
                len(step[1]), size if type(order) is IdentityOrder else 1, pad_to
            )
            own = slice(share.places.start, share.places.stop)
            return (step[0][own], step[1][own], step[2]), share
        # The other ranks' keys are never computed.
        holes = self._holes_in(order)
        first = holes.filled_before(start)
        count = min(whole, holes.filled_before(order.length()) - first)
        if count < (whole if self.settings.drop_last else 1):
            return None
        share = self.rank.share(count, 1, pad_to)
        found = holes.positions_of(first + np.array([*share.places, count - 1]))
        return (found[:-1], order.at(found[:-1]), int(found[-1]) + 1), share

    def _holes_in(self, order: RandomAccessOrder) -> Holes:
        excluded = self.settings.edits.excluded()
        if self._holes is None or self._holes.excluded is not excluded:
            inside = excluded[excluded < order.length()]
            self._holes = Holes(excluded, order.positions_of(inside) if len(inside) else inside)
        return self._holes

    def _negatives(self, task: Task, pool: NegativePool) -> NegativeCandidates:
        positions = as_indices(task.positions)
        assert positions is not None
        if len(task.spares):  # each needs its own, in case it becomes an anchor
            positions = np.append(positions, -1 - task.start * 256 - np.arange(len(task.spares)))
        extra = 0 if self.on_error == "raise" else max(_SPARE_NEGATIVES, pool.count)
        extra *= 4 ** task.widened[1]
        return NegativeCandidates(
            pool.draw(self.seed, self._anchors(task), positions, extra), pool.count
        )

    def widened(self, task: Task, *, samples: bool) -> Task:
        """`task` with four times the spare samples, or negatives, since its own have run out."""
        task = task._replace(widened=(task.widened[0] + samples, task.widened[1] + (not samples)))
        if samples:
            task = task._replace(spares=self._wanted_spares(SPARES * 4 ** task.widened[0]))
        if self.pool is not None:
            task = task._replace(negatives=self._negatives(task, self.pool))
        return task if self.settings.edits.is_empty() else self.patched(task)

    def _wanted_spares(self, count: int) -> Keys:
        """About `count` keys that are not excluded, or all that there are."""
        asked, spares = count, self.order.spares(count)
        while self.settings.edits.excludes_any():
            places = np.flatnonzero(self._are_wanted(spares))
            if len(places) >= count or len(spares) < asked or asked > _MAX_HOLES:
                return _picked(spares, places[:: max(1, len(places) // count)])
            spares = self.order.spares(asked := asked * 4)
        return spares

    def patched(self, task: Task) -> Task:
        """`task` with the edits that its samples have now."""
        edits = self.settings.edits
        if task.negatives is not None and self._edits_reach_negatives:
            patches = edits.patches(task.negatives.indices.reshape(-1))
            task = task._replace(negatives=task.negatives._replace(patches=patches))
        patches = edits.patches(self._anchors(task))
        return task._replace(patches=patches) if patches or task.patches else task

    def indices_read(self, task: Task) -> Integers:
        """All that an edit could concern."""
        if task.negatives is None or not self._edits_reach_negatives:
            return self._anchors(task)
        return np.append(self._anchors(task), task.negatives.indices)

    def _anchors(self, task: Task) -> Integers:
        """The indices of its keys, and then of its spares."""
        indices = self.indices(task.keys)
        return np.append(indices, self.indices(task.spares)) if len(task.spares) else indices

    @property
    def length_needs_order(self) -> bool:
        """Whether only the keys themselves can tell how many of them are excluded."""
        is_drawn = (
            not isinstance(self.order, RandomAccessOrder | BatchSamplerOrder)
            and self.order.is_predictable
        )
        return is_drawn and self._has_holes()

    @property
    def is_length_exact(self) -> bool:
        """Whether `batches` is sure to be right, unless all of a batch's samples are bad."""
        if isinstance(self.order, BatchSamplerOrder):
            return False
        is_counted = not self.length_needs_order or self.order.length() <= MAX_COUNTED
        return self.order.is_predictable and is_counted

    def _wanted_left(self, cursor: Cursor) -> int | None:
        """How many keys are to come that are not excluded, if the order can be read ahead."""
        basis, known = self._live and self._live.basis(), self._upcoming
        if known is None or known[0] != basis or cursor.position < known[1]:
            keys = self.order.upcoming(cursor, self.seed)
            if keys is None or (len(keys) and as_indices(keys) is None):
                return None
            known = self._upcoming = basis, cursor.position, self.indices(keys)
        wanted = self._are_wanted(known[2][cursor.position - known[1] :])
        for start, stop in cursor.ahead:
            wanted[start - cursor.position : stop - cursor.position] = False
        return int(np.count_nonzero(wanted))

    def batches(self, cursor: Cursor, *, may_draw: bool = True) -> int:
        """The batches delivered and those to come. It is an upper bound where keys are unknown."""
        if isinstance(self.order, BatchSamplerOrder):
            return self.order.length()
        left = self._wanted_left(cursor) if may_draw and self.length_needs_order else None
        if left is not None:
            return cursor.batches + self.settings.batches_of(left, self.rank.world_size)
        if self._live is not None:
            left = self._live.left(cursor)
            return cursor.batches + self.settings.batches_of(left, self.rank.world_size)
        length = self.order.length()
        spans = [(0, cursor.position), *cursor.ahead]
        left = length - cursor.delivered
        if isinstance(self.order, RandomAccessOrder) and self.settings.edits.excludes_any():
            excluded = self.settings.edits.excluded()
            left -= int((excluded < length).sum())
            if cursor.position or cursor.ahead:  # before that, the order may not be drawn yet
                holes = self._holes_in(self.order).positions
                left += int(np.diff(holes.searchsorted(spans)).sum())
        return cursor.batches + self.settings.batches_of(left, self.rank.world_size)

    def is_over(self, cursor: Cursor) -> bool:
        """Whether nothing is left. False if only pulling a foreign sampler early could tell."""
        try:
            may_be_over = self.batches(cursor) <= cursor.batches
        except TypeError:
            return False
        return may_be_over and (bool(self._live) or self.cut(cursor.position, cursor) is None)

    def _group(self, order: BatchSamplerOrder, start: int, cursor: Cursor) -> Cut | None:
        first, delivered = start, dict(cursor.ahead)
        while True:
            first = delivered.get(first, first)
            stop = order.group_stop(first)
            if stop == first:
                return None
            keys = order.keys(first, stop)
            if keys[0] is EMPTY_GROUP:
                return range(0), [], stop
            if not self.settings.edits.excludes_any():
                return range(first, stop), keys, stop
            if len(places := np.flatnonzero(self._are_wanted(keys))):
                return places + first, _picked(keys, places), stop
            first = stop
            self._check_holes(stop - start)

    def _close_up(self, start: int, size: int, cursor: Cursor) -> tuple[Integers, Keys]:
        """The first `size` positions from `start` on that are not holes, and their keys."""
        positions, pieces, first, missing = [], [], start, size
        for attempt in itertools.count():
            # Ask for just what is missing, as a foreign sampler expects, until holes abound.
            asked = missing << min(max(0, attempt - 3), 12)
            keys = self.order.keys(first, first + asked)
            wanted = self._are_wanted(keys) if self._has_holes() else np.ones(len(keys), dtype=bool)
            for begin, end in cursor.ahead:
                wanted[max(0, begin - first) : max(0, end - first)] = False
            places = np.flatnonzero(wanted)[:missing]
            positions.append(places + first)
            pieces.append(_picked(keys, places))
            first, missing = first + asked, missing - len(places)
            if not missing or len(keys) < asked:
                break
            self._check_holes(first - start)
        if isinstance(keys, np.ndarray):
            return np.concatenate(positions), np.concatenate(pieces)
        return np.concatenate(positions), [key for piece in pieces for key in piece]

    def _check_holes(self, passed: int) -> None:
        if passed > _MAX_HOLES and not isinstance(self.order, RandomAccessOrder):
            raise RuntimeError(
                f"The sampler gave {_MAX_HOLES:,} indices without filling a batch, because they "
                "are excluded. Revert some exclusions."
            )

    def _has_holes(self) -> bool:
        return self.settings.edits.excludes_any() and type(self.order) is not IdentityOrder

    def _are_wanted(self, keys: Keys) -> Array:
        return ~self.settings.edits.are_excluded(self.indices(keys))

    def indices(self, keys: Keys) -> Integers:
        if isinstance(keys, np.ndarray):
            return keys
        indices = as_indices(keys)
        if indices is None:
            raise TypeError(
                "Edits and negatives go by integer index, but the sampler gave the keys "
                f"{name_keys(keys)}. Do without them, or use a sampler of single integers with "
                "batch_size=."
            )
        if indices.min(initial=0) >= 0:
            return indices
        return np.where(indices < 0, indices + len(self._dataset), indices)


def _picked(keys: Keys, places: Integers) -> Keys:
    return keys[places] if isinstance(keys, np.ndarray) else [keys[place] for place in places]
