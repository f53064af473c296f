"""A mixture's keys by position: which source each is from, and which row of that source."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._edits.exclusions import ExcludedIndices
from .._edits.mixing import MixturePlace, SourceWeights, included_counts
from .._plan.orders.permutations import SeededShuffleOrder
from .._types import NO_INDICES, Integers
from .._util.rng import mix
from .mixture_schedule import credit_after, in_steps, interleave, shares_of, without_paused

_CHUNK = 4096
"""The rows that are planned at a time, once nothing has changed for a while."""
_MAX_CELLS = 1 << 16
"""The most that the steps of a chunk, times the sources, may come to."""
_MAX_SCANNED = 1 << 20
KEPT_ROWS, KEPT_CHUNKS = 1 << 18, 4096
"""How far back a place is known, for `put_back` and for a state as of an earlier batch."""


class Exclusions(ExcludedIndices):
    """The excluded indices at one moment, and what they leave of each source."""

    def __init__(self, ends: Sequence[int], indices: Integers = NO_INDICES) -> None:
        super().__init__(indices)
        self.included = included_counts(ends, indices)

    def are_included(self, keys: Integers) -> Integers:
        """Return the places of the keys that are not excluded."""
        found = self.indices.take(self.indices.searchsorted(keys), mode="clip")
        return np.flatnonzero(found != keys)

    def shares(self, weights: SourceWeights) -> Integers | None:
        """Return the shares of the sources that have a row to give, or None if none has."""
        usable = np.array(weights) * (self.included > 0)
        return shares_of(usable) if usable.any() else None


class SourceShuffles:
    """Each source's indices as an endless series of shuffles, which depends on the seed alone."""

    def __init__(self, ends: Sequence[int], seed: int) -> None:
        self._bounds, self._seed = list(itertools.pairwise([0, *ends])), seed
        self._current: dict[int, tuple[int, SeededShuffleOrder]] = {}

    def take(
        self, source: int, place: int, count: int, exclusions: Exclusions
    ) -> tuple[Integers, Integers]:
        """Return the next `count` indices that are not excluded, and the place after each."""
        start, stop = self._bounds[source]
        size, included = stop - start, int(exclusions.included[source])
        keys, places = [], []
        while count:
            number, offset = divmod(place, size)
            asked = count if included == size else min(2 * count * size // included, _MAX_SCANNED)
            found = start + self._shuffle(source, number).keys(offset, offset + asked)
            kept = np.arange(len(found)) if included == size else exclusions.are_included(found)
            kept = kept[:count]
            keys.append(found[kept])
            places.append(kept + (place + 1))
            place, count = place + len(found), count - len(kept)
        return np.concatenate(keys), np.concatenate(places)

    def _shuffle(self, source: int, number: int) -> SeededShuffleOrder:
        current = self._current.get(source)
        if current is None or current[0] != number:
            start, stop = self._bounds[source]
            shuffle = SeededShuffleOrder(stop - start, mix(self._seed, source, number))
            current = self._current[source] = number, shuffle
        return current[1]


class _Chunk(NamedTuple):
    """Consecutive rows that were planned together."""

    start: int
    before: MixturePlace
    shares: Integers = NO_INDICES
    sources: Integers = NO_INDICES
    keys: Integers = NO_INDICES
    places: Integers = NO_INDICES
    """The place of each row's source after that row."""

    @property
    def stop(self) -> int:
        return self.start + len(self.keys)

    def place_at(self, position: int) -> MixturePlace:
        # Credit is not yet spread here, since a paused source may resume before a row is given.
        if not (count := position - self.start):
            return self.before
        places, sources = self.before.places.copy(), self.sources[:count]
        np.maximum.at(places, sources, self.places[:count])
        credit = credit_after(without_paused(self.before.credit, self.shares), self.shares, sources)
        return self.before._replace(places=places, credit=credit)

    def until(self, position: int) -> _Chunk:
        return _Chunk(*self[:3], *(rows[: position - self.start] for rows in self[3:]))


class MixtureTerms(NamedTuple):
    """What decides a mixture's keys, besides its place."""

    shares: Integers | None
    exclusions: Exclusions
    length: int
    step_size: int | None = None
    """The rows of all ranks' batches together, if they are known."""


class MixedKeys:
    """One epoch's keys, planned a chunk at a time. Where the chunks end changes no key."""

    def __init__(
        self, ends: Sequence[int], place: MixturePlace, position: int, terms: MixtureTerms
    ) -> None:
        self._shuffles = SourceShuffles(ends, place.seed)
        self._chunks = [_Chunk(position, place.over(ends))]
        self._terms, self._steps = terms, 1

    def replan(self, position: int, terms: MixtureTerms) -> None:
        """Have the keys from `position` on follow other terms."""
        chunks = self._chunks
        number = _holding(chunks, position)
        kept = [*chunks[:number], chunks[number].until(position)]
        self._chunks, self._terms, self._steps = kept, terms, 1

    def keys(self, start: int, stop: int) -> Integers:
        chunks, terms = self._chunks, self._terms
        while terms.shares is not None and chunks[-1].stop < min(stop, terms.length):
            chunks.append(self._chunk_after(chunks[-1], terms.shares))
        pieces = [
            chunk.keys[max(0, start - chunk.start) : max(0, stop - chunk.start)]
            for chunk in chunks[_holding(chunks, start) : _holding(chunks, stop) + 1]
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _chunk_after(self, last: _Chunk, shares: Integers) -> _Chunk:
        place, (_, exclusions, length, size) = last.place_at(last.stop), self._terms
        credit, left = without_paused(place.credit, shares), length - last.stop
        if size is None:
            sources = interleave(shares, credit, min(_CHUNK, left))
        else:
            size = min(size, left)
            steps = min(self._steps, left // size, _CHUNK // size, _MAX_CELLS // len(shares))
            sources = in_steps(shares, credit, size, max(1, steps))
            self._steps = 2 * len(sources) // size  # a change wastes what was planned ahead

        counts = np.bincount(sources)
        taken = [
            self._shuffles.take(source, int(place.places[source]), int(counts[source]), exclusions)
            for source in np.flatnonzero(counts).tolist()
        ]
        keys, places = np.empty((2, len(sources)), np.int64)
        by_source = sources.argsort(kind="stable")
        keys[by_source], places[by_source] = map(np.concatenate, zip(*taken, strict=True))
        return _Chunk(last.stop, place, shares, sources, keys, places)

    def retains(self, position: int) -> bool:
        return position >= self._chunks[0].start

    def place_at(self, position: int) -> MixturePlace:
        """Return the sources' places once the keys before `position` have been given."""
        chunks = self._chunks
        if position < chunks[0].start:
            raise ValueError(
                f"after= names a batch {chunks[-1].stop - position:,} samples back, and the "
                "mixture's place then is no longer kept. Pass a more recent info."
            )
        return chunks[_holding(chunks, position)].place_at(position)

    def forget(self, position: int) -> None:
        chunks = self._chunks
        if position - chunks[0].start > 2 * KEPT_ROWS or len(chunks) > 2 * KEPT_CHUNKS:
            by_rows = _holding(chunks, position - KEPT_ROWS)
            self._chunks = chunks[max(by_rows, _holding(chunks, position) - KEPT_CHUNKS) :]


def _holding(chunks: list[_Chunk], position: int) -> int:
    """Return the number of the last chunk that begins at or before `position`, or else 0."""
    return max(0, bisect.bisect_right(chunks, position, key=lambda chunk: chunk.start) - 1)
