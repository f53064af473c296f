"""The arrangement of samples into batches of P identities with K instances each.

A *group* is the K instances of one identity in a batch. A *cell* is an identity's samples from one
camera. An identity with more groups than it needs goes through its samples in several *laps*.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._tree.field_values import factorize, ranks, sorted_by, spans
from .._types import Array, Integers

_CHUNK = 1 << 14
"""The rough number of samples grouped at a time, which keeps the work in the CPU's cache."""


class IdentityRules(NamedTuple):
    instances: int
    covers_samples: bool
    num_batches: int | None


class _Remaining(NamedTuple):
    """The samples and groups that an epoch has yet to deliver."""

    seen: Array | None
    """A mask of the samples that were delivered, in their sorted order."""
    samples: Integers
    """The number of samples that each cell must still supply."""
    groups: Integers
    """The number of groups that each identity must still supply."""


class Identities:
    """The samples `rows`, sorted by identity and camera, from which batches are arranged."""

    def __init__(
        self, rules: IdentityRules, rows: Integers, labels: Array, cameras: Array | None
    ) -> None:
        self._rules, self._length = rules, len(labels)
        cells, self._count = factorize(labels if len(rows) == len(labels) else labels[rows])
        owners = np.arange(self._count)
        if cameras is not None:
            identities, (codes, camera_count) = cells, factorize(cameras[rows])
            cells, cell_count = factorize(identities * camera_count + codes)
            owners = np.empty(cell_count, np.int64)
            owners[cells] = identities
        self._members, self._cell_sizes = sorted_by(cells, rows, self._length)
        self._cell_starts = np.cumsum(self._cell_sizes) - self._cell_sizes
        self._cell_counts = np.bincount(owners)
        self._first_cells = np.cumsum(self._cell_counts) - self._cell_counts
        self._sizes = self._by_identity(self._cell_sizes)

    @functools.cached_property
    def fingerprint(self) -> int:
        total = zlib.crc32(ascii(tuple(self._rules)).encode())
        for numbers in (self._members, self._cell_sizes, self._cell_counts):
            total = zlib.crc32(numbers.astype("<i8").data, total)
        return total

    def check(self, size: int) -> None:
        """Raise unless batches of this size can be made, and name the nearest values that work."""
        instances, identities = self._rules.instances, self._count
        largest = identities * instances
        if size % instances == 0 and size <= largest:
            return
        if largest == 0:
            raise ValueError(
                "No identity is left: every sample is excluded or has the ignore_label."
            )
        below = min(size // instances * instances, largest)
        sizes = [s for s in (below, below + instances) if 0 < s <= largest]
        fitting = [k for k in range(1, size + 1) if size % k == 0 and size // k <= identities]
        nearest = [k for k in fitting if k < instances][-1:]
        nearest += [k for k in fitting if k > instances][:1]
        problem = f"is not a multiple of num_instances={instances}"
        if instances > size:
            problem = f"is smaller than num_instances={instances}"
        elif size % instances == 0:
            problem = (
                f"with num_instances={instances} needs {size // instances} identities, "
                f"but there are only {identities}"
            )
        raise ValueError(
            f"batch_size={size} {problem}. Use batch_size={' or '.join(map(str, sizes))}, "
            f"or num_instances={' or '.join(map(str, nearest))}."
        )

    def batches(self, batch_size: int, delivered: Integers, done: int) -> int:
        return self._batches(batch_size, self._due(delivered), done)

    def arrange(self, batch_size: int, delivered: Integers, done: int, seed: int) -> Array:
        due, instances = self._due(delivered), self._rules.instances
        batches = self._batches(batch_size, due, done)
        if not batches:
            return np.empty(0, np.int64)
        random = np.random.default_rng(seed)
        total = batches * batch_size // instances
        order = random.permutation(self._count)
        needed = np.minimum(due.groups[order], batches)
        levels = needed, np.minimum(needed + -(-total // self._count), batches)
        counts = apportion(np.array([total]), np.array([self._count]), levels, random)
        slots = assign_slots(counts, batches, random)
        groups, firsts = np.empty((2, self._count), np.int64)
        groups[order], firsts[order] = counts, np.cumsum(counts) - counts

        # The groups land all over this array, so it pays to keep it small and to move rows whole.
        narrow = np.min_scalar_type(self._length)
        arranged = np.empty(total, np.dtype((np.void, instances * narrow.itemsize)))
        chosen = np.flatnonzero(groups)
        work = np.cumsum(self._sizes[chosen] + groups[chosen] * instances) // (2 * _CHUNK)
        cuts = [0, *(np.flatnonzero(np.diff(work)) + 1).tolist(), len(chosen)]
        for start, stop in itertools.pairwise(cuts):
            some = chosen[start:stop]
            places = slots[spans(firsts[some], groups[some])]
            rows = self._groups(some, groups[some], due, random).astype(narrow)
            arranged.put(places, rows.view(arranged.dtype))
        return arranged.view(narrow)

    def _by_identity(self, of_cells: Integers) -> Integers:
        return np.add.reduceat(of_cells, self._first_cells)

    def _due(self, delivered: Integers) -> _Remaining:
        seen, unseen = None, self._cell_sizes
        if len(delivered):
            flags = np.zeros(max(self._length, delivered.max() + 1), dtype=bool)
            flags[delivered] = True
            seen = flags[self._members]
            unseen = np.add.reduceat(~seen, self._cell_starts, dtype=np.int64)
        if self._rules.covers_samples:
            return _Remaining(seen, unseen, -(-self._by_identity(unseen) // self._rules.instances))
        untouched = self._by_identity(unseen) == self._sizes
        return _Remaining(seen, np.zeros_like(unseen), untouched.astype(np.int64))

    def _batches(self, batch_size: int, due: _Remaining, done: int) -> int:
        if self._rules.num_batches is not None:
            return max(0, self._rules.num_batches - done)
        # An identity comes once in a batch, so the largest may need more than all would fill.
        filled = -(-int(due.groups.sum()) * self._rules.instances // batch_size)
        return max(filled, int(due.groups.max(initial=0)))

    def _groups(
        self, identities: Integers, counts: Integers, due: _Remaining, random: np.random.Generator
    ) -> Integers:
        """Return `counts` groups for each of `identities`, with a row for each group."""
        instances = self._rules.instances
        cells = spans(self._first_cells[identities], self._cell_counts[identities])
        longest = -(-self._sizes[identities] // instances)
        if has_cameras := len(cells) > len(identities):
            # With a group for each sample of its busiest camera, no group needs a camera twice.
            starts = np.cumsum(self._cell_counts[identities]) - self._cell_counts[identities]
            longest = np.maximum(longest, np.maximum.reduceat(self._cell_sizes[cells], starts))
        laps = -(-counts // longest)
        lap, owners, longest = ranks(laps), np.repeat(identities, laps), np.repeat(longest, laps)
        groups = np.minimum(longest, np.repeat(counts, laps) - lap * longest)

        slots = groups * instances
        cells, quotas = self._first_cells[owners], slots
        if has_cameras:
            covers = (lap == 0) & (groups >= due.groups[owners])
            cells, quotas = self._camera_quotas(owners, groups, covers, due, random)
        line = self._lined_up(cells, quotas, due.seen, random)
        # Round-robin spreads a camera over the most groups, and a sample's repeats over others.
        firsts = spans(np.cumsum(slots) - slots, groups)
        steps = np.repeat(groups, groups)[:, None] * np.arange(instances)
        grouped: Integers = line[firsts[:, None] + steps]
        return grouped

    def _camera_quotas(
        self,
        owners: Integers,
        groups: Integers,
        covers: Array,
        due: _Remaining,
        random: np.random.Generator,
    ) -> tuple[Integers, Integers]:
        """Return each lap's cells, and how many of the lap's slots each cell gets."""
        counts, slots = self._cell_counts[owners], groups * self._rules.instances
        laps = np.repeat(np.arange(len(owners)), counts)
        cells = spans(self._first_cells[owners], counts)[shuffled_within(laps, random)]
        sizes, repeats = self._cell_sizes[cells], (slots // self._sizes[owners])[laps]
        levels = (
            due.samples[cells] * covers[laps],  # what the epoch must cover
            np.minimum(sizes, groups[laps]),  # a camera in more groups
            groups[laps],  # and in all of them, though a sample comes again
            sizes * np.maximum(repeats, 1),  # the rest, evenly
            sizes * (repeats + 1),
        )
        return cells, apportion(slots, counts, levels, random)

    def _lined_up(
        self, cells: Integers, quotas: Integers, seen: Array | None, random: np.random.Generator
    ) -> Integers:
        """Return each cell's quota of samples, unseen ones first and with repeats side by side."""
        sizes = self._cell_sizes[cells]
        places = spans(self._cell_starts[cells], sizes)
        runs = np.repeat(2 * np.arange(len(cells)), sizes)
        places = places[shuffled_within(runs if seen is None else runs + seen[places], random)]
        each, extra = np.divmod(quotas, sizes)
        times = np.repeat(each, sizes) + (ranks(sizes) < np.repeat(extra, sizes))
        return np.repeat(self._members[places], times)


def apportion(
    totals: Integers, counts: Integers, levels: Iterable[Integers], random: np.random.Generator
) -> Integers:
    """Divide each total among its `counts` takers, raising them towards each level in turn.

    Where a level is out of reach, each taker gets a part in proportion to what it lacks.
    """
    starts = np.cumsum(counts) - counts
    quotas, left = np.zeros(counts.sum(), np.int64), totals
    for level in levels:
        lacks = np.maximum(level - quotas, 0)
        lacking = np.add.reduceat(lacks, starts)
        given, whole = np.minimum(left, lacking), np.maximum(lacking, 1)
        # Rounding a running sum keeps the total, and the random offset keeps it fair.
        running = np.cumsum(lacks) - np.repeat(np.cumsum(lacking) - lacking, counts)
        part, of, offset = (np.repeat(a, counts) for a in (given, whole, random.integers(whole)))
        quotas += (running * part + offset) // of - ((running - lacks) * part + offset) // of
        left = left - given
        if not left.any():
            break
    return quotas


def shuffled_within(runs: Integers, random: np.random.Generator) -> Integers:
    """Return the order that sorts `runs`, with ties broken at random."""
    noise = random.integers(1 << 32, size=len(runs))
    return np.argsort(runs << 32 | noise).astype(np.int64, copy=False)


def assign_slots(counts: Integers, batches: int, random: np.random.Generator) -> Integers:
    """Return a slot for each of the owners' `counts` groups, at most one per owner and batch.

    The groups fill the first slot of every batch in a random order, then the second, and so on.
    Only an owner who spans two such rounds could meet itself.
    """
    ends = np.cumsum(counts)
    width = int(ends[-1]) // batches
    edges = np.arange(width) * batches
    spanning = ends.searchsorted(edges, side="right")
    batch_of = random.permuted(np.tile(np.arange(batches), (width, 1)), axis=1)
    assigned_before, to_assign = edges - (ends - counts)[spanning], ends[spanning] - edges
    for slot in np.flatnonzero(assigned_before).tolist():
        free = np.ones(batches, dtype=bool)
        free[batch_of[slot - 1, -assigned_before[slot] :]] = False
        first = np.flatnonzero(free[batch_of[slot]])[: to_assign[slot]]
        batch_of[slot] = np.append(batch_of[slot, first], np.delete(batch_of[slot], first))
    slots: Integers = (batch_of * width + np.arange(width)[:, None]).reshape(-1)
    return slots
