"""The steps that deliver the rest of an epoch, found from how many samples each bucket has left.

Think of the samples as sorted from the longest to the shortest. They are cut into batches that are
as large as their first bucket allows, and neighbouring batches form a step, with one for each rank.
That fixes how many samples a step takes from which buckets, whatever the seed. The steps are then
shuffled, and each takes the next samples of those buckets.

Taking a step out moves no other step's cuts, and a step's turn depends only on how many are left in
its bucket. So a schedule that is made anew after any step goes on just as the old one would.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._types import Array, Integers
from .buckets import Buckets, hashed_fractions
from .limits import Limits

_FIRST_CHUNK, _LARGEST_CHUNK = 1 << 11, 1 << 16
"""Samples to plan at a time. It starts small, since the budget may change at every step."""


class StepChunk(NamedTuple):
    """Some steps in the order of their delivery, each with a batch for each rank."""

    indices: Array
    bounds: list[int]
    """Where each batch begins in `indices`, and the last ends. A rank's last one may be empty."""
    buckets: Integers
    """Each batch's first bucket, as a place in `Buckets.numbers`."""


def count_batches(left: Integers, sizes: Integers) -> Integers:
    """Return the number of batches that begin in each bucket."""
    counts, taken = [], 0
    for samples, size in zip(left.tolist(), sizes.tolist(), strict=True):
        counts.append(max(0, -((taken - samples) // size)))
        taken += counts[-1] * size - samples
    return np.array(counts, np.int64)


def count_steps(left: Integers, sizes: Integers, world_size: int) -> int:
    return -(-int(count_batches(left, sizes).sum()) // world_size)


def _ranges(starts: Integers, counts: Integers) -> Integers:
    """Return `counts[i]` consecutive numbers from each `starts[i]`, joined."""
    ranges: Integers = (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
    return ranges


class Schedule:
    """An iterator over the chunks of the steps that are left.

    Args:
        queue: Samples sorted by bucket, of which those to come are the last `left` of each bucket.
        ends: Where each bucket ends in `queue`.
        seed: Shuffles the steps. Without one, the longest samples come first.
    """

    def __init__(
        self,
        buckets: Buckets,
        limits: Limits,
        world_size: int,
        seed: int | None,
        queue: Array,
        ends: Integers,
        left: Integers,
    ) -> None:
        self._buckets, self._world_size, self._seed = buckets, world_size, seed
        self._queue, self._ends, self._left = queue, ends, left
        self._has_fixed_shapes = limits.num_shapes is not None
        self.sizes, self.widths = limits.shapes(buckets)
        whole_epoch = -(-count_batches(buckets.counts, self.sizes).cumsum() // world_size)
        self._steps_per_epoch = np.maximum(1, np.diff(whole_epoch, prepend=0))
        self._chunk_size = _FIRST_CHUNK

    def __iter__(self) -> Schedule:
        return self

    def __next__(self) -> StepChunk:
        if not (samples := int(self._left.sum())):
            raise StopIteration
        world_size, counts = self._world_size, count_batches(self._left, self.sizes)
        batches_through, samples_through = counts.cumsum(), (counts * self.sizes).cumsum()

        def locate(batches: Integers) -> tuple[Integers, Integers]:
            buckets = batches_through.searchsorted(batches, "right")
            later = batches_through[buckets] - batches
            return samples_through[buckets] - later * self.sizes[buckets], buckets

        # The step of the shortest samples is not full, so it comes last. If it has too few for
        # all ranks, the one before it waits too, and gives it some.
        full_steps = int(batches_through[-1] - 1) // world_size
        is_too_few = samples - locate(np.array([full_steps * world_size]))[0][0] < world_size
        shares = bool(is_too_few and full_steps and not self._has_fixed_shapes)
        if full_steps == shares:
            return self._take(*self._even_step(samples, world_size * (1 + shares)))
        steps = self._next_steps(np.minimum(-(-batches_through // world_size), full_steps - shares))
        starts, buckets = locate((steps[:, None] * world_size + np.arange(world_size)).ravel())
        self._chunk_size = min(4 * self._chunk_size, _LARGEST_CHUNK)
        return self._take(starts, self.sizes[buckets], buckets)

    def _next_steps(self, through: Integers) -> Integers:
        """Return the steps whose turn is next, given how many begin in each bucket or before it."""
        left, per_epoch = np.diff(through, prepend=0), self._steps_per_epoch
        if self._seed is None:
            size = int(self.sizes[left.astype(bool).argmax()]) * self._world_size
            return np.arange(min(through[-1], 1 + self._chunk_size // size))
        # Each bucket's steps are spread evenly over the epoch, at random within their shares of
        # it. A turn is the part of the epoch that is then still to come.
        horizon = ((left - 1) / per_epoch).max() - self._chunk_size / self._buckets.counts.sum()
        counts = np.clip(left - np.floor(horizon * per_epoch).astype(np.int64) + 1, 0, left)
        steps, buckets = _ranges(through - left, counts), np.arange(len(left)).repeat(counts)
        countdown = through[buckets] - steps
        jitter = hashed_fractions(countdown << 16 | self._buckets.numbers[buckets], self._seed)
        turns = (countdown - jitter) / per_epoch[buckets]
        order: Integers = (-turns).argsort(kind="stable")
        return steps[order[: np.count_nonzero(turns >= horizon)]]

    def _even_step(self, samples: int, batches: int) -> tuple[Integers, Integers, Integers]:
        """Spread all samples evenly over so many batches, and return those of the first step."""
        through, start, found = self._left.cumsum(), 0, []
        for rank in range(self._world_size):
            bucket = int(through.searchsorted(min(start, samples - 1), "right"))
            size = min(int(self.sizes[bucket]), -((start - samples) // (batches - rank)))
            found.append((start, size, bucket))
            start += size
        starts, sizes, buckets = np.array(found, np.int64).T
        return starts, sizes, buckets

    def _take(self, starts: Integers, sizes: Integers, buckets: Integers) -> StepChunk:
        """Fill the batches that lie at these places among the sorted samples that are left."""
        left = self._left
        sources = left.cumsum().searchsorted(_ranges(starts, sizes), "right").astype(np.uint16)
        taken, indices = np.bincount(sources, minlength=len(left)), np.empty(len(sources), np.int64)
        indices[sources.argsort(kind="stable")] = self._queue[_ranges(self._ends - left, taken)]
        self._left = left - taken
        return StepChunk(indices, [0, *sizes.cumsum().tolist()], buckets)
