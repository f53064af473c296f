"""The order of `BlockShuffleSampler(by_rank=True)`, in which each rank reads its own blocks.

A position counts the rows that all ranks have delivered, so exclusions leave no holes among the
positions. Each rank passes over its own, and the rest of the epoch is dealt again whenever the
shares would no longer end in the same step.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from .._edits.exclusions import ExcludedIndices, LiveExclusions
from .._plan.batchers import Batcher, Cut, EpochSpec, Holes, Rank, Shard
from .._plan.settings import LiveSettings
from .._tree.block_stores import stores_in
from .._tree.blocks import OpenBlocks
from .._types import ALL_BLOCKS, NEARBY_BLOCKS, NO_INDICES, Cursor, Integers, Keys
from .block_dealing import deal
from .block_order import BlockOrder
from .block_shares import Pieces, Shares, ShuffledLine

_CHUNK = 4096
_KEPT_STRETCHES = 256
"""The number of changes of the terms across which batches can be put back."""


class ShareTerms(NamedTuple):
    """What decides how many rows each rank is to read."""

    exclusions: ExcludedIndices
    batch_size: int
    pads: bool


class Stretch(NamedTuple):
    """The steps from one position on, for as long as the terms stay the same."""

    position: int
    runs: Integers
    heads: Integers
    """The slot at which each rank goes on."""
    left: Integers
    """The rows that each rank has to come."""
    holes: Holes
    """The slots of the excluded rows."""

    def heads_at(self, position: int) -> Integers:
        """Return the slot after each rank's last row, at the end of a step."""
        done, taken = position - self.position, self.left
        if done < taken.sum():
            taken = np.full_like(taken, done // len(taken))
        firsts = self.heads - self.holes.positions.searchsorted(self.heads)
        return np.where(taken > 0, self.holes.positions_of(firsts + taken - 1) + 1, self.heads)

    def until(self, position: int) -> Stretch:
        """Return what is needed to go back to the steps before `position`."""
        holes = self.holes.positions
        edges = np.stack([self.heads, self.heads_at(position)], 1).reshape(-1)
        return self._replace(
            holes=Holes(NO_INDICES, holes[edges.searchsorted(holes, "right") % 2 == 1])
        )


class RankSteps:
    """A stretch as one rank reads it. A *number* counts through the slots that are no holes."""

    def __init__(
        self, stretch: Stretch, shares: Shares, terms: ShareTerms, earlier: tuple[Stretch, ...]
    ) -> None:
        self.stretch, self.shares, self.terms, self.earlier = stretch, shares, terms, earlier
        self.end = stretch.position + int(stretch.left.sum())
        holes = stretch.holes.positions
        self.firsts: Integers = stretch.heads - holes.searchsorted(stretch.heads)
        self.bounds: list[int] = (shares.bounds - holes.searchsorted(shares.bounds)).tolist()
        self.chunk = 0, NO_INDICES
        """A number, and the indices from it on."""


class RankBlocksOrder(BlockOrder):
    """An order that gives each rank a share of the blocks, and deals the rest again as needed.

    The steps from a position on are a function of what was delivered before it and of the terms of
    the moment. So all ranks find the same ones, however often each has planned meanwhile.
    """

    kind, is_live, is_pure = "block-shuffled (by_rank=True)", True, True

    def __init__(self, *blocks: Any, settings: LiveSettings, rank: Rank) -> None:
        super().__init__(*blocks)
        self._settings, self._rank = settings, rank
        self._exclusions = LiveExclusions(ExcludedIndices)
        self._line: ShuffledLine | None = None
        self._wanted = 0, self._terms(pads=False)
        self._restored: tuple[Stretch, ...] = ()
        self._steps: RankSteps | None = None

    @property
    def is_drawn(self) -> bool:
        return self._line is not None or self._draws_nothing()

    def _lined_up(self) -> ShuffledLine:
        if self._line is None:
            self._line = ShuffledLine(self._sizes, self._drawn_seed())
        return self._line

    def basis(self) -> ExcludedIndices:
        return self._exclusions.current(self._settings.edits)

    def facts(self) -> dict[str, Any]:
        return {"blocks_open and the blocks (a checksum)": self._fingerprint()}

    # Planning

    def _terms(self, pads: bool) -> ShareTerms:
        return ShareTerms(self.basis(), self._settings.batch_size, pads)

    def plan(self, position: int, pads: bool) -> None:
        """Have the steps from `position` on follow the terms of the moment. Nothing is drawn."""
        self._wanted = position, self._terms(pads)

    def _current(self) -> RankSteps:
        steps = self._steps = self._steps_from(*self._wanted)
        return steps

    def _history(self) -> tuple[Stretch, ...]:
        steps = self._steps
        return self._restored if steps is None else (*steps.earlier, steps.stretch)

    def _stretches_before(self, position: int) -> tuple[Stretch, ...]:
        if not self.retains(position):
            raise ValueError(
                f"The exclusions or the batch size have changed more than {_KEPT_STRETCHES} times "
                "since that batch, so its place is no longer known. Pass a more recent info."
            )
        return tuple(each for each in self._history() if each.position < position)

    def retains(self, position: int) -> bool:
        return not position or any(each.position < position for each in self._history()[:1])

    def _steps_from(self, position: int, terms: ShareTerms) -> RankSteps:
        known = self._steps
        if known is not None and known.terms == terms and known.stretch.position <= position:
            return known
        line, world_size, indices = (
            self._lined_up(),
            self._rank.world_size,
            terms.exclusions.indices,
        )
        excluded = Holes(NO_INDICES, line.places_of(self._rows_of(indices[indices < self._length])))
        earlier: tuple[Stretch, ...] = ()
        if position:
            *older, last = self._stretches_before(position)
            earlier = (*older[-_KEPT_STRETCHES:], last.until(position))
            heads = last.heads_at(position)
            shares = Shares(line, last.runs, len(heads), self._blocks_open)
            stretch = _stretch_of(shares, position, heads, excluded)
            quotas = self._quotas(int(stretch.left.sum()), terms)
            if np.array_equal(quotas, stretch.left):
                return RankSteps(stretch, shares, terms, earlier)
            pieces = shares.rest(heads)
        else:
            quotas = self._quotas(self._length - len(excluded.positions), terms)
            pieces = Pieces(line.edges[:-1], line.edges[1:], np.full(len(self._sizes), -1))
        shares = Shares(line, deal(line, pieces, excluded, quotas), world_size, self._blocks_open)
        stretch = _stretch_of(shares, position, shares.bounds[:-1], excluded)
        return RankSteps(stretch, shares, terms, earlier)

    def _quotas(self, rows: int, terms: ShareTerms) -> Integers:
        """Return how many of these rows each rank gets, in whole steps and a short last one."""
        size, world_size = terms.batch_size, self._rank.world_size
        steps, rest = divmod(rows, size * world_size)
        quotas = np.full(world_size, steps * size)
        for number in range(world_size if rest else 0):
            shard = self._rank._replace(number=number).shard(rest, 1, size * terms.pads)
            quotas[number] += 0 if shard.is_filler else len(shard.rows)
        return quotas

    def left(self, cursor: Cursor) -> int:
        """Return how many rows are to come, less the excluded ones."""
        exclusions, position, steps = self.basis(), cursor.position, self._steps
        if not position:  # the order may not be drawn yet
            return self._length - int(exclusions.indices.searchsorted(self._length))
        terms = (self._wanted[1] if steps is None else steps.terms)._replace(exclusions=exclusions)
        return self._steps_from(position, terms).end - position

    # Reading

    def _indices_at(self, steps: RankSteps, numbers: Integers) -> Integers:
        places = steps.shares.places_at(steps.stretch.holes.positions_of(numbers))
        return self._indices_of(self._lined_up().rows_in(places))

    def keys(self, start: int, stop: int) -> Integers:
        """Return the next rows of all ranks in turn, which are the same on every rank."""
        steps = self._current()
        done = np.arange(start, min(stop, steps.end), dtype=np.int64) - steps.stretch.position
        turns, ranks = np.divmod(done, self._rank.world_size)
        exists = turns < steps.stretch.left[ranks]
        return self._indices_at(steps, (steps.firsts[ranks] + turns)[exists])

    def _batch_at(self, steps: RankSteps, start: int) -> tuple[range, Shard] | None:
        """Return the numbers of this rank's batch in the step at `start`, and its shard."""
        rank, (_, size, pads) = self._rank, steps.terms
        turn = max(0, start - steps.stretch.position) // rank.world_size
        whole = size * rank.world_size
        if (samples := min(whole, steps.end - start)) < (whole if self._settings.drop_last else 1):
            return None
        shard = rank.shard(samples, 1, size * pads)
        begin, end = steps.bounds[rank.number : rank.number + 2]
        if shard.is_filler:  # it repeats its own last row, whose block is open, if it has had any
            end = end if begin < end else steps.bounds[1]
            return range(end - 1, end), shard
        first = int(steps.firsts[rank.number]) + turn
        return range(first, min(first + len(shard.rows), end)), shard

    def cut(self, start: int) -> Cut | None:
        steps = self._current()
        if (batch := self._batch_at(steps, start)) is None:
            return None
        (numbers, shard), (first, indices) = batch, steps.chunk
        if numbers.start < first or numbers.stop > first + len(indices):
            first, end = numbers.start, steps.bounds[self._rank.number + 1]
            ahead = np.arange(first, max(numbers.stop, min(first + _CHUNK, end)), dtype=np.int64)
            _, indices = steps.chunk = first, self._indices_at(steps, ahead)
        keys = indices[numbers.start - first : numbers.stop - first]
        step_size = shard.step_size if self._rank.world_size > 1 else 0
        # A sample is seeded by its index, which unlike its position is the same on any world size.
        return (keys, keys, start + shard.step_size), shard.pad_to, shard.is_filler, step_size

    def peek(self, start: int) -> Integers:
        steps = self._current()
        if (batch := self._batch_at(steps, start)) is None:
            return NO_INDICES
        return self._indices_at(steps, np.arange(batch[0].start, batch[0].stop, dtype=np.int64))

    def open_blocks(self, start: int, reach: int) -> OpenBlocks:
        steps = self._current()
        if reach == ALL_BLOCKS:
            return self._open(self._lined_up(), None)
        batch = self._batch_at(steps, start)
        assert batch is not None
        slots = steps.stretch.holes.positions_of(np.array([batch[0][0], batch[0][-1]]))
        return self._open(self._lined_up(), steps.shares.blocks_around(slots, reach))

    # States

    def save(self, position: int) -> Any:
        saved = super().save(position)
        if position:
            stretch = self._stretches_before(position)[-1]
            saved["runs"] = torch.tensor(stretch.runs)
            saved["heads"] = torch.tensor(stretch.heads_at(position))
        return saved

    def restore(self, saved: Any, position: int) -> None:
        super().restore(saved, position)
        if position:
            runs, heads = saved["runs"].cpu().numpy(), saved["heads"].cpu().numpy()
            holes = Holes(NO_INDICES, NO_INDICES)
            # It stands for all the steps before, and has no more to give.
            self._restored = (Stretch(position - 1, runs, heads, np.zeros_like(heads), holes),)
        self.plan(position, pads=False)


def _stretch_of(shares: Shares, position: int, heads: Integers, excluded: Holes) -> Stretch:
    holes, ends = Holes(NO_INDICES, shares.slots_of(excluded.positions)), shares.bounds[1:]
    left = ends - heads - (holes.positions.searchsorted(ends) - holes.positions.searchsorted(heads))
    return Stretch(position, shares.runs, heads, left, holes)


class RankBlocksBatcher(Batcher):
    """A batcher that gives each rank the next rows of its own share."""

    order: RankBlocksOrder
    keeps_order = True

    def __init__(self, order: RankBlocksOrder, spec: EpochSpec) -> None:
        super().__init__(order, spec)
        self.max_reach = NEARBY_BLOCKS if stores_in(self.dataset) else ALL_BLOCKS

    def follow(self, cursor: Cursor, seed: int, pads: bool) -> None:
        self.order.plan(cursor.position, pads)

    def cut(self, start: int, cursor: Cursor, pads: bool) -> Cut | None:
        return self.order.cut(start)

    def peek(self, start: int, cursor: Cursor) -> Keys | None:
        return self.order.peek(start) if self.order.is_drawn else None

    def open_blocks(self, start: int, positions: range | Integers, reach: int) -> OpenBlocks:
        return self.order.open_blocks(start, reach)

    def count(self, cursor: Cursor, seed: int | None) -> int:
        left = self.order.left(cursor)
        return cursor.batches + self.settings.batches_of(left, self.rank.world_size)

    @property
    def is_count_exact(self) -> bool:
        return True
