"""Batchers, which form an order's positions into batches, shard them and count them."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._edits.weights import Weights
from .._tree.blocks import OpenBlocks
from .._tree.parts import source_ends
from .._types import NO_INDICES, Array, Cursor, Integers, Keys
from .._util.keys import as_indices
from .._util.messages import name_keys
from .orders.base import MAX_COUNTED, Order, RandomAccessOrder
from .orders.sampler import EMPTY_GROUP, BatchSamplerOrder
from .settings import LiveSettings

Span: TypeAlias = tuple[range | Integers, Keys, int]
"""Some positions, their keys, and the position after them."""
Cut: TypeAlias = tuple[Span, int, bool, int]
"""A batch's span, followed by its task's `pad_to`, `is_filler` and `step_size`."""
MAX_HOLES = 10_000_000
"""The number of excluded keys in a row after which a user's sampler is given up on."""
_LOOKED_UP = 4096
"""The size of a step from which it is quicker to look up one rank's keys alone."""


class Shard(NamedTuple):
    """One rank's part of the samples of a step."""

    rows: range
    pad_to: int
    is_filler: bool
    """Whether the step had nothing left for this rank, which then repeats another's samples."""
    step_size: int


class Rank(NamedTuple):
    """A process's place among the ranks. All cut the same steps, so their cursors agree."""

    number: int = 0
    world_size: int = 1
    pads_at_end: bool = False
    """Whether a short step fills rank after rank, so that all padding follows all real rows."""

    def shard(self, samples: int, unit: int, pad_to: int) -> Shard:
        """Return this rank's shard. Shards are as equal as runs of `unit` samples allow."""
        runs = samples // unit
        each, extra = divmod(runs, self.world_size)
        most = max(each + (extra > 0), pad_to // unit)
        first = self.number * each + min(self.number, extra)
        count = each + (self.number < extra)
        if self.pads_at_end:
            first = self.number * most
            count = max(0, min(most, runs - first))
        if not count:
            first = self.number % runs
        rows = range(first * unit, (first + max(1, count)) * unit)
        is_short = most * unit > len(rows)
        return Shard(rows, max(pad_to, most * unit) if is_short else pad_to, not count, samples)


class EpochSpec(NamedTuple):
    """The inputs from which a sampler supplies an epoch's order and batcher."""

    dataset: Any
    settings: LiveSettings
    rank: Rank
    seed: int | None
    """The epoch's own seed. With one, the order depends on no generator of the user's."""
    length: int | None
    """The length of a saved epoch, during which the dataset may have grown."""
    weights: Weights
    label_field: Any


class Batcher(ABC):
    """The rule that forms an epoch's batches, under the current batch size and exclusions."""

    group_size = 0
    """The number of consecutive keys that share an identity, or 0 if there are no such groups."""
    substitutes_within: tuple[int, ...] = ()
    """The ends of the ranges of indices within which a bad sample's substitute is sought first."""
    count_needs_keys = False
    """Whether only the drawn keys can tell how many of them are excluded."""
    keeps_order = False
    """Whether its place is one position, so that no batch may be delivered out of turn."""
    max_reach: int | None = None
    """If spares and negatives come from `open_blocks`, the widest reach to fall back on."""

    def __init__(self, order: Order, spec: EpochSpec) -> None:
        self.order, self.settings, self.rank = order, spec.settings, spec.rank
        self._dataset = spec.dataset

    @property
    def dataset(self) -> Any:
        """The dataset whose storage the order follows."""
        return self._dataset if self.order.dataset is None else self.order.dataset

    @functools.cached_property
    def source_ends(self) -> tuple[int, ...] | None:
        """The index at which each part of the dataset ends, if it is a concatenation."""
        return source_ends(self._dataset)

    def follow(self, cursor: Cursor, seed: int, pads: bool) -> None:
        """Bring the batches from the cursor on up to date."""
        self.order.follow(cursor, seed)

    @abstractmethod
    def cut(self, start: int, cursor: Cursor, pads: bool) -> Cut | None:
        """Return the batch that begins at `start` and repeats nothing, or None at the end."""

    def peek(self, start: int, cursor: Cursor) -> Keys | None:
        """Return this rank's keys of a step that would begin at about `start`, changing nothing.

        There are none past the end. None says that the order cannot be looked ahead, or not yet.
        """
        return None

    @abstractmethod
    def count(self, cursor: Cursor, seed: int | None) -> int:
        """Return the batches delivered and to come. Without a `seed`, no key is drawn for it."""

    @property
    def is_count_exact(self) -> bool:
        """Return whether `count` is sure to be right, unless all of a batch's samples are bad."""
        return False

    def save(self, cursor: Cursor) -> int | None:
        """Return the batches that all ranks have had, if a resumed epoch depends on that."""
        return None

    def restore(self, cursor: Cursor, all_batches: int) -> None:  # noqa: B027
        """Take back the number that `save` gave, perhaps on another world size."""

    def spares(self, start: int, count: int) -> Keys:
        """Return about `count` keys that may replace bad samples of the batch at `start`."""
        return self.order.spares(count)

    def open_blocks(self, start: int, positions: range | Integers, reach: int) -> OpenBlocks:
        """Return the blocks within reach of this rank's batch, if there is a `max_reach`."""
        raise NotImplementedError

    def pad_lengths(self, start: int) -> Mapping[Any, int] | None:
        """Return the length that each field of the batch at `start` must be padded to, if any."""
        return None

    def indices(self, keys: Keys) -> Integers:
        """Return keys as non-negative indices, or raise `TypeError` if they are not integers."""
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

    def are_included(self, keys: Keys) -> Array:
        """Return a mask that is true for each key that is not excluded."""
        return ~self.settings.edits.are_excluded(self.indices(keys))

    def _check_holes(self, passed: int) -> None:
        if passed > MAX_HOLES and self.order.stored_length is None:  # it may be endless
            raise RuntimeError(
                f"The sampler gave {MAX_HOLES:,} indices without filling a batch, because they "
                "are excluded. Revert some exclusions."
            )


class FixedSizeBatcher(Batcher):
    """A batcher that takes `batch_size` keys for each rank, passing over excluded ones."""

    _upcoming: tuple[object, int, Integers] | None = None
    """The order's basis, a position, and the indices that were to come from that position on."""

    def __init__(self, order: Order, spec: EpochSpec, run_length: int = 1) -> None:
        """`run_length` keys in a row stay on one rank, wherever a step consists of such runs."""
        super().__init__(order, spec)
        self._run_length = run_length

    def _batch_size(self) -> int:
        return self.settings.batch_size

    def _has_holes(self) -> bool:
        return self.settings.edits.excludes_any()

    def cut(self, start: int, cursor: Cursor, pads: bool) -> Cut | None:
        size = self._batch_size()
        pad_to = size if pads else 0
        if self.rank.world_size == 1:
            span = self._step(start, size, cursor)
            return span and (span, pad_to, False, 0)
        return self._sharded(start, size, pad_to, cursor)

    def _step(self, start: int, size: int, cursor: Cursor) -> Span | None:
        positions: range | Integers
        if cursor.ahead or self._has_holes():
            positions, keys = self._close_up(start, size, cursor)
        else:
            keys = self.order.keys(start, start + size)
            positions = range(start, start + len(keys))
        if len(keys) < (size if self.settings.drop_last else 1):
            return None
        return positions, keys, int(positions[-1]) + 1

    def _sharded(self, start: int, size: int, pad_to: int, cursor: Cursor) -> Cut | None:
        """Return this rank's shard of a step of all ranks."""
        if (step := self._step(start, size * self.rank.world_size, cursor)) is None:
            return None
        samples, unit = len(step[1]), size if self.group_size else self._run_length
        shard = self.rank.shard(samples, 1 if samples % unit or size % unit else unit, pad_to)
        own = slice(shard.rows.start, shard.rows.stop)
        return (step[0][own], step[1][own], step[2]), *shard[1:]

    def _close_up(self, start: int, size: int, cursor: Cursor) -> tuple[Integers, Keys]:
        """Return the first `size` positions from `start` on that are no holes, and their keys."""
        positions, pieces, first, missing = [], [], start, size
        for attempt in itertools.count():
            # Ask for just what is missing, as a user's sampler expects, until holes abound.
            asked = missing << min(max(0, attempt - 3), 12)
            keys = self.order.keys(first, first + asked)
            wanted = self.are_included(keys) if self._has_holes() else np.ones(len(keys), bool)
            for begin, end in cursor.ahead:
                wanted[max(0, begin - first) : max(0, end - first)] = False
            places = np.flatnonzero(wanted)[:missing]
            positions.append(places + first)
            pieces.append(picked(keys, places))
            first, missing = first + asked, missing - len(places)
            if not missing or len(keys) < asked:
                break
            self._check_holes(first - start)
        if isinstance(keys, np.ndarray):
            return np.concatenate(positions), np.concatenate(pieces)
        return np.concatenate(positions), [key for piece in pieces for key in piece]

    @property
    def count_needs_keys(self) -> bool:  # type: ignore[override]
        is_permutation = self.order.stored_length is not None
        return self.order.is_predictable and not is_permutation and self._has_holes()

    @property
    def is_count_exact(self) -> bool:
        is_counted = not self.count_needs_keys or self.order.length() <= MAX_COUNTED
        return self.order.is_predictable and is_counted

    def count(self, cursor: Cursor, seed: int | None) -> int:
        left = self._left(cursor, seed)
        return cursor.batches + self.settings.batches_of(left, self.rank.world_size)

    def _left(self, cursor: Cursor, seed: int | None) -> int:
        """Return how many keys are to come, less the excluded ones if those can be known."""
        if seed is None or not self.count_needs_keys:
            return self.order.left(cursor)
        basis, known = self.order.basis(), self._upcoming
        if known is None or known[0] != basis or cursor.position < known[1]:
            keys = self.order.upcoming(cursor, seed)
            if keys is None or as_indices(keys) is None:
                return self.order.left(cursor)
            known = self._upcoming = basis, cursor.position, self.indices(keys)
        wanted = self.are_included(known[2][cursor.position - known[1] :])
        for start, stop in cursor.ahead:
            wanted[start - cursor.position : stop - cursor.position] = False
        return int(np.count_nonzero(wanted))


class Holes:
    """The positions of an order's excluded indices."""

    def __init__(self, excluded: Integers, positions: Integers) -> None:
        self.excluded, self.positions = excluded, np.sort(positions)
        self._filled_before = self.positions - np.arange(len(positions))

    def filled_before(self, position: int) -> int:
        return position - int(self.positions.searchsorted(position))

    def positions_of(self, numbers: Integers) -> Integers:
        """Return the positions of the non-excluded keys with these ordinal numbers."""
        positions: Integers = numbers + self._filled_before.searchsorted(numbers, "right")
        return positions


class RandomAccessBatcher(FixedSizeBatcher):
    """A batcher of fixed-size batches of a permutation, which computes only this rank's keys."""

    order: RandomAccessOrder
    _holes: Holes | None = None

    def _sharded(self, start: int, size: int, pad_to: int, cursor: Cursor) -> Cut | None:
        if cursor.ahead or size * self.rank.world_size < _LOOKED_UP:
            return super()._sharded(start, size, pad_to, cursor)
        return self._looked_up(start, size, pad_to)

    def peek(self, start: int, cursor: Cursor) -> Keys | None:
        if not self.order.is_drawn:
            return None
        cut = self._looked_up(start, self._batch_size(), 0)
        return NO_INDICES if cut is None else cut[0][1]

    def _looked_up(self, start: int, size: int, pad_to: int) -> Cut | None:
        """Return this rank's shard of a step, without computing the other ranks' keys."""
        holes, whole = self._current_holes(), size * self.rank.world_size
        first = holes.filled_before(start)
        count = min(whole, holes.filled_before(self.order.length()) - first)
        if count < (whole if self.settings.drop_last else 1):
            return None
        shard = self.rank.shard(count, 1, pad_to)
        found = holes.positions_of(first + np.array([*shard.rows, count - 1]))
        return (found[:-1], self.order.at(found[:-1]), int(found[-1]) + 1), *shard[1:]

    def _current_holes(self) -> Holes:
        order, excluded = self.order, self.settings.edits.excluded()
        if self._holes is None or self._holes.excluded is not excluded:
            inside = excluded[excluded < order.length()]
            self._holes = Holes(excluded, order.positions_of(inside) if len(inside) else inside)
        return self._holes

    def _left(self, cursor: Cursor, seed: int | None) -> int:
        left = self.order.left(cursor)
        if self._has_holes():
            left -= int((self.settings.edits.excluded() < self.order.length()).sum())
            if cursor.position or cursor.ahead:  # before that, the order may not be drawn yet
                spans = [(0, cursor.position), *cursor.ahead]
                left += int(np.diff(self._current_holes().positions.searchsorted(spans)).sum())
        return left


class BatchSamplerBatcher(Batcher):
    """A batcher that gives each rank a group of a user's batch sampler, less the excluded keys."""

    order: BatchSamplerOrder
    _carried = 0
    """The correction to the count of groups, for steps taken on another world size."""

    def cut(self, start: int, cursor: Cursor, pads: bool) -> Cut | None:
        number, world_size = self.rank.number, self.rank.world_size
        step: list[Span] = []
        while len(step) < world_size:
            positions, keys, start = self._next_group(start, cursor)
            if positions is None:
                break
            if len(keys) or world_size == 1:  # a rank with no rows would miss the others' step
                step.append((positions, keys, start))
        if not step:
            return None
        step_size = sum(len(span[1]) for span in step) if world_size > 1 else 0
        return (*step[number % len(step)][:2], start), 0, number >= len(step), step_size

    def _next_group(self, start: int, cursor: Cursor) -> tuple[range | Integers | None, Keys, int]:
        """Return the span of the next group that is due, whose positions are None at the end."""
        first, delivered = start, dict(cursor.ahead)
        while True:
            first = delivered.get(first, first)
            stop = self.order.group_stop(first)
            if stop == first:
                return None, [], stop
            keys = self.order.keys(first, stop)
            if keys[0] is EMPTY_GROUP:
                return range(0), [], stop
            if not self.settings.edits.excludes_any():
                return range(first, stop), keys, stop
            if len(places := np.flatnonzero(self.are_included(keys))):
                return places + first, picked(keys, places), stop
            first = stop
            self._check_holes(stop - start)

    def count(self, cursor: Cursor, seed: int | None) -> int:
        left = self.order.length() - self.save(cursor)
        return cursor.batches - (-left // self.rank.world_size)

    def save(self, cursor: Cursor) -> int:
        return cursor.batches * self.rank.world_size + self._carried

    def restore(self, cursor: Cursor, all_batches: int) -> None:
        self._carried += all_batches - self.save(cursor)


def picked(keys: Keys, places: Integers) -> Keys:
    """Return the keys at these places, in the same kind of container."""
    return keys[places] if isinstance(keys, np.ndarray) else [keys[place] for place in places]
