"""The order and the batcher of `MixtureSampler`, which follow `remix`, exclusions and resizes."""

from __future__ import annotations

import functools
import zlib
from typing import Any

import numpy as np

from .._edits.exclusions import LiveExclusions
from .._edits.mixing import Mixing, MixturePlace, SourceWeights
from .._plan.batchers import EpochSpec, FixedSizeBatcher
from .._plan.orders.base import Order, RunningEpoch, draw_seed
from .._types import NO_INDICES, Cursor, Integers
from .._util.rng import mix
from .mixture_keys import Exclusions, MixedKeys, MixtureTerms, SourceShuffles

_MIN_SPARES = 4
"""The fewest spares of each source."""


class MixtureOrder(Order):
    """An epoch of a mixture, which begins where the sources stood after the last delivery."""

    kind, is_live, is_pure = "mixed", True, True
    _epoch: RunningEpoch

    def __init__(self, sampler: Any, spec: EpochSpec, samplers_own: Mixing) -> None:
        self._sampler, self._ends = sampler, sampler.cumulative_sizes
        self._seed, self._settings, self._rank = spec.seed, spec.settings, spec.rank
        self._length = self.stored_length = spec.length or len(sampler)
        self._mixing = spec.weights.mixing
        self._holders = [self._mixing] if spec.seed is not None else [self._mixing, samplers_own]
        """The keepers of the place. Unseeded, the sampler's next loader goes on, as torch's."""
        self._exclusions = LiveExclusions(functools.partial(Exclusions, self._ends))
        self._keys: MixedKeys | None = None
        self._start = 0
        """The position from which this order has planned."""
        self._terms = MixtureTerms(None, Exclusions(self._ends), self._length)
        self._spare_seed = 0
        self._spares: tuple[MixtureTerms, int, Integers] | None = None
        self.batch_size = spec.settings.batch_size

    def serve(self, epoch: RunningEpoch) -> None:
        self._epoch = epoch

    def basis(self) -> tuple[SourceWeights, Exclusions]:
        weights = self._mixing.weights or self._sampler.weights
        return weights, self._exclusions.current(self._settings.edits)

    def facts(self) -> dict[str, Any]:
        place = self._planned().place_at(self._start)
        return {
            "the sources' sizes (a checksum)": zlib.crc32(ascii(self._ends).encode()),
            "the sources' weights": self.basis()[0],
            "the sources' places": place.places.tolist(),
        }

    def follow(self, cursor: Cursor, seed: int) -> None:
        (weights, exclusions), size = self.basis(), self._settings.batch_size
        step_size = size * self._rank.world_size
        self._terms = MixtureTerms(exclusions.shares(weights), exclusions, self._length, step_size)
        self.batch_size, self._spare_seed = size, seed
        if self._keys is not None:
            self._keys.replan(cursor.position, self._terms)
        elif self._seed is not None:  # or else it is drawn at the first key, as in torch
            self._planned()

    def _planned(self) -> MixedKeys:
        if self._keys is None:
            place = self._inherited()
            if place is None:
                seed = draw_seed(self._sampler.generator) if self._seed is None else self._seed
                place = MixturePlace.first(seed, len(self._ends))
                place = place._replace(loader_seed=self._epoch.seed, is_private=self._seed is None)
            self._keys = MixedKeys(self._ends, place, self._start, self._terms)
            self._lead()
        return self._keys

    def _inherited(self) -> MixturePlace | None:
        """Return the place that earlier epochs have left, unless it belongs to another seed."""
        place = next(filter(None, (holder.find_place() for holder in self._holders)), None)
        if place is None or self._epoch.seed not in (None, place.loader_seed):
            return None
        return None if place.is_private and self._seed is not None else place

    def _lead(self) -> None:
        """Have later epochs begin where this one stops."""
        for holder in self._holders:
            holder.find_place = self._delivered_place

    def _delivered_place(self) -> MixturePlace:
        return self._planned().place_at(self._epoch.cursor.position)

    def carried_over(self, position: int) -> tuple[Mixing, MixturePlace | None]:
        place = self._inherited() if self._keys is None else self._keys.place_at(position)
        return self._mixing, place

    def keys(self, start: int, stop: int) -> Integers:
        return self._planned().keys(start, stop)

    def length(self) -> int:
        return self._length

    def left(self, cursor: Cursor) -> int:
        weights, exclusions = self.basis()
        return super().left(cursor) if exclusions.included[np.flatnonzero(weights)].any() else 0

    def spares(self, count: int) -> Integers:
        """Return rows of each source that is not paused, so a substitute can be of the same."""
        terms = self._terms
        if self._spares is None or self._spares[0] is not terms or self._spares[1] != count:
            active = [] if terms.shares is None else np.flatnonzero(terms.shares).tolist()
            shuffles = SourceShuffles(self._ends, mix(self._spare_seed, count))
            each = max(_MIN_SPARES, -(-count // max(1, len(active))))
            wanted = np.minimum(each, terms.exclusions.included).tolist()
            rows = [shuffles.take(n, 0, wanted[n], terms.exclusions)[0] for n in active]
            self._spares = terms, count, np.concatenate([NO_INDICES, *rows])
        return self._spares[2]

    def forget(self, position: int) -> None:
        self._planned().forget(position)
        self._lead()  # again, since a peek may have begun a later epoch

    def retains(self, position: int) -> bool:
        return self._keys is None or self._keys.retains(position)

    def save(self, position: int) -> Any:
        # The places are saved with the weights, since they hold between epochs too.
        return None if self._keys is None and not position else {}

    def restore(self, saved: Any, position: int) -> None:
        self._start = position


class MixtureBatcher(FixedSizeBatcher):
    """A batcher that takes a mixture's steps as they were planned, with no excluded row in them."""

    order: MixtureOrder

    def __init__(self, sampler: Any, spec: EpochSpec, samplers_own: Mixing) -> None:
        super().__init__(MixtureOrder(sampler, spec, samplers_own), spec)
        self.source_ends = self.substitutes_within = sampler.cumulative_sizes

    def _batch_size(self) -> int:
        return self.order.batch_size  # another thread may have changed the loader's since

    def _has_holes(self) -> bool:
        return False
