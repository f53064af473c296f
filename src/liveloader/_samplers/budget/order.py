"""The order and the batcher of `BudgetSampler`, which follow the budget and the loader's edits."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._plan.batchers import Batcher, Cut, EpochSpec, Holes
from ..._plan.orders.base import Order, draw_seed
from ..._types import NO_INDICES, Array, Cursor, Integers
from ..._util.rng import set_state, state_of
from .buckets import Buckets, Shuffle, count_by_bucket
from .limits import Limits
from .live import REMEDY, LiveBudget
from .schedule import Schedule, StepChunk, count_steps


def _extent(cursor: Cursor) -> int:
    return cursor.ahead[-1][1] if cursor.ahead else cursor.position


def _positions_ahead(cursor: Cursor) -> Integers:
    return np.concatenate([NO_INDICES, *(np.arange(*span) for span in cursor.ahead)])


class Ledger:
    """The sample at each position of an epoch, as far as that is planned."""

    def __init__(self) -> None:
        self.indices: Array = np.empty(0, np.int32)
        self._tally: tuple[Buckets, int, Integers] | None = None
        """Some buckets, a position, and how many samples of each lie before that position."""

    def rewind(self, cursor: Cursor, buckets: Buckets) -> None:
        """Make room for all samples, at the positions that are not delivered."""
        if self._tally is not None and self._tally[1] > cursor.position:
            self._tally = None
        known = self.indices[: _extent(cursor)]
        if len(self.indices) < (size := _extent(cursor) + len(buckets.lengths)):
            indices = np.empty(size + len(buckets.lengths), buckets.index_type)
            indices[: len(known)] = known
            self.indices = indices

    def restore(self, cursor: Cursor, buckets: Buckets, delivered: Integers) -> None:
        """Put the delivered samples at the delivered positions. No cursor can tell their order."""
        self.rewind(cursor, buckets)
        gone = np.full(cursor.delivered - len(delivered), len(buckets.lengths))
        indices = np.append(delivered, gone)
        self.indices[: cursor.position] = indices[: cursor.position]
        self.indices[_positions_ahead(cursor)] = indices[cursor.position :]

    def delivered(self, cursor: Cursor, buckets: Buckets) -> Array:
        return self._at([(0, cursor.position), *cursor.ahead], buckets)

    def _at(self, spans: Any, buckets: Buckets) -> Array:
        indices = np.concatenate([self.indices[start:stop] for start, stop in spans])
        return indices[indices < len(buckets.lengths)]

    def left(self, cursor: Cursor, buckets: Buckets) -> Integers:
        """Return how many samples of each bucket are to come."""

        def count(spans: Any) -> Integers:
            return count_by_bucket(buckets.of_sample[self._at(spans, buckets)])[buckets.numbers]

        tally = self._tally
        if tally is None or tally[0] is not buckets or tally[1] > cursor.position:
            tally = buckets, 0, np.zeros_like(buckets.counts)
        before = tally[2] + count([(tally[1], cursor.position)])
        self._tally = buckets, cursor.position, before
        left: Integers = buckets.counts - before
        return left - count(cursor.ahead) if cursor.ahead else left


class Queue(NamedTuple):
    """The samples that were to come at a position, by bucket. Steps take from each one's front."""

    buckets: Buckets
    position: int
    indices: Array
    ends: Integers


class Origin(NamedTuple):
    """What the steps to come were planned from."""

    cursor: Cursor
    buckets: Buckets
    limits: Limits
    holes: Holes
    """The positions that were delivered out of turn, which the steps pass over."""


class BudgetOrder(Order):
    """An order that plans the undelivered samples again whenever the budget or a length changes."""

    kind, is_live, is_pure = "budgeted", True, True
    origin: Origin
    schedule: Schedule | None = None

    def __init__(self, spec: EpochSpec) -> None:
        assert spec.settings.budget is not None
        self._live: LiveBudget = spec.settings.budget
        self._settings, self._world_size = spec.settings, spec.rank.world_size
        self._shuffles, self._generator = self._live.sampler.shuffle, self._live.sampler.generator
        self._seed = spec.seed if self._shuffles else None
        self._generator_state: Any = None
        self._restored: Integers = NO_INDICES
        self._ledger = Ledger()
        self._shuffle: Shuffle | None = None
        self._queue: Queue | None = None
        self._chunks: list[tuple[int, StepChunk]] = []
        """The planned steps that may be asked for, each chunk with its first sample's ordinal."""
        self._planned = 0
        """The ordinal after the last planned sample. Ordinals are positions, less the holes."""

    @property
    def live(self) -> LiveBudget:
        """The loader's budget, unless `set_sampler` has given it an unrelated sampler."""
        current = self._settings.budget
        if current is not None and current.source is self._live.source:
            self._live = current
        return self._live

    def basis(self) -> tuple[Buckets, Limits]:
        live = self.live
        return live.current(self._settings.edits), live.limits

    def facts(self) -> dict[str, Any]:
        buckets, limits = self.basis()
        sizes = limits.shapes(buckets)[0].tolist()
        return {
            "the lengths (a checksum)": buckets.checksum,
            "the rows of a batch, by length": sizes,
        }

    def follow(self, cursor: Cursor, seed: int) -> None:
        if self._generator_state is not None and self._generator is not None:
            set_state(self._generator, self._generator_state)
        self._generator_state = None
        buckets, limits = self.basis()
        limits.check(buckets, REMEDY)
        self._ledger.rewind(cursor, buckets)
        holes = Holes(NO_INDICES, _positions_ahead(cursor))
        self.schedule, self._chunks, self._planned = None, [], cursor.position
        self.origin = Origin(cursor, buckets, limits, holes)

    def shuffled(self, stored: Buckets) -> Shuffle:
        if self._shuffles and self._seed is None:
            self._seed = draw_seed(self._generator)  # at the first key, as torch's loader would
        if (shuffle := self._shuffle) is None or shuffle.stored is not stored:
            shuffle = self._shuffle = Shuffle(stored, self._seed)
        return shuffle

    def _begin(self) -> Schedule:
        cursor, buckets, limits, _ = self.origin
        left, queue = self._ledger.left(cursor, buckets), self._queue
        is_known = queue is not None and queue.buckets is buckets and not cursor.ahead
        if queue is None or not is_known or cursor.position < queue.position:
            delivered = self._ledger.delivered(cursor, buckets)
            indices = self.shuffled(buckets.stored).queue(buckets, delivered)
            queue = self._queue = Queue(buckets, _extent(cursor), indices, left.cumsum())
        return Schedule(buckets, limits, self._world_size, self._seed, *queue[2:], left)

    def chunk_at(self, ordinal: int) -> tuple[int, StepChunk] | None:
        """Return the chunk that holds a sample, with its first ordinal, or None at the end."""
        while ordinal >= self._planned:
            self.schedule = self.schedule or self._begin()
            if (chunk := next(self.schedule, None)) is None:
                return None
            first, stop = self._planned, self._planned + len(chunk.indices)
            if self.origin.cursor.ahead:
                positions = self.origin.holes.positions_of(np.arange(first, stop))
                self._ledger.indices[positions] = chunk.indices
            else:
                self._ledger.indices[first:stop] = chunk.indices
            self._chunks.append((first, chunk))
            self._planned = stop
        return next(entry for entry in reversed(self._chunks) if entry[0] <= ordinal)

    def forget(self, position: int) -> None:
        chunks = self._chunks
        if len(chunks) > 1 and chunks[1][0] <= self.origin.holes.filled_before(position):
            del chunks[0]

    def keys(self, start: int, stop: int) -> Integers:
        holes = self.origin.holes
        first, last = holes.filled_before(start), holes.filled_before(stop)
        if last > max(first, self._planned):
            self.chunk_at(last - 1)
        positions = holes.positions_of(np.arange(first, min(last, self._planned)))
        return self._ledger.indices[positions].astype(np.int64)

    def length(self) -> int:
        return int(self.basis()[0].counts.sum())

    def steps_left(self, cursor: Cursor) -> int:
        buckets, limits = self.basis()
        left = self._ledger.left(cursor, buckets)
        return count_steps(left, limits.shapes(buckets)[0], self._world_size)

    def save_at(self, cursor: Cursor) -> Any:
        if self._shuffles and self._seed is None:
            return None
        stored, generator = self.basis()[0].stored, self._generator_state
        if generator is None and self._generator not in (None, torch.default_generator):
            generator = state_of(self._generator)
        delivered = self.shuffled(stored).compress(self._ledger.delivered(cursor, stored))
        plan = {"seed": self._seed, "lengths": stored.checksum}
        return {**plan, "delivered": delivered, "generator": generator}

    def restore(self, saved: Any, position: int) -> None:
        if saved is None:
            return
        stored = self.basis()[0].stored
        if saved["lengths"] != stored.checksum:
            raise ValueError(
                "it was saved with other lengths than this BudgetSampler has. Give it the same "
                "ones, or resume from the end of an epoch"
            )
        if (saved["seed"] is not None) != self._shuffles:
            raise ValueError(
                f"it was saved in the middle of an epoch with shuffle={not self._shuffles}. Give "
                "the BudgetSampler the same"
            )
        self._seed, self._generator_state = saved["seed"], saved["generator"]
        self._restored = self.shuffled(stored).expand(*saved["delivered"])

    def restore_cursor(self, cursor: Cursor) -> None:
        self._ledger.restore(cursor, self.basis()[0].stored, self._restored)
        self._restored = NO_INDICES


class BudgetBatcher(Batcher):
    """A batcher that gives each rank its batch of a budget order's step."""

    order: BudgetOrder

    def __init__(self, spec: EpochSpec) -> None:
        super().__init__(BudgetOrder(spec), spec)

    def _batch_at(self, start: int) -> tuple[int, StepChunk, int, int] | None:
        """Return a step's chunk with its first ordinal, the step's first batch, and this rank's."""
        origin = self.order.origin
        ordinal = origin.holes.filled_before(start) if origin.cursor.ahead else start
        if (found := self.order.chunk_at(ordinal)) is None:
            return None
        first, chunk = found
        step = bisect.bisect_right(chunk.bounds, ordinal - first) - 1
        own = step + self.rank.number
        if chunk.bounds[own] == chunk.bounds[own + 1]:  # it repeats another rank's
            own = step + self.rank.number % (chunk.bounds.index(chunk.bounds[own], step) - step)
        return first, chunk, step, own

    def cut(self, start: int, cursor: Cursor, pads: bool) -> Cut | None:
        if (found := self._batch_at(start)) is None:
            return None
        first, chunk, step, own = found
        origin, bounds, world_size = self.order.origin, chunk.bounds, self.rank.world_size
        positions: range | Integers = range(first + bounds[own], first + bounds[own + 1])
        stop = first + bounds[step + world_size]
        if origin.cursor.ahead:
            shifted = origin.holes.positions_of(np.array([*positions, stop - 1]))
            positions, stop = shifted[:-1], int(shifted[-1]) + 1
        pad_to = 0
        if origin.limits.fills_last and self.order.schedule is not None:
            pad_to = int(self.order.schedule.sizes[chunk.buckets[own]])
        span = positions, chunk.indices[bounds[own] : bounds[own + 1]], stop
        step_size = bounds[step + world_size] - bounds[step] if world_size > 1 else 0
        return span, pad_to, own != step + self.rank.number, step_size

    def _bucket_at(self, start: int) -> int | None:
        found = self._batch_at(start)
        return found and int(found[1].buckets[found[3]])

    def spares(self, start: int, count: int) -> Integers:
        """Return samples that are at most as long as the batch's, so that it keeps its budget."""
        if (bucket := self._bucket_at(start)) is None:
            return NO_INDICES
        buckets = self.order.origin.buckets
        first = int(buckets.stored.start_of(buckets.numbers[bucket]))
        spares = self.order.shuffled(buckets.stored).indices[first : first + count]
        return spares[buckets.of_sample[spares] >= buckets.numbers[bucket]].astype(np.int64)  # type: ignore[no-any-return]

    def pad_lengths(self, start: int) -> Mapping[Any, int] | None:
        origin, schedule = self.order.origin, self.order.schedule
        if origin.limits.num_shapes is None or schedule is None:
            return None
        width = float(schedule.widths[self._bucket_at(start)])
        return self.order.live.pad_lengths(width)

    def count(self, cursor: Cursor, seed: int | None) -> int:
        return cursor.batches + self.order.steps_left(cursor)

    @property
    def is_count_exact(self) -> bool:
        return True

    def restore(self, cursor: Cursor, all_batches: int) -> None:
        self.order.restore_cursor(cursor)
