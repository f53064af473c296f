"""The state of a mixture of sources: a weight and a place for each, which outlive an epoch."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._tree.identify import origin
from .._types import Integers
from .._util.arrays import check_weights, numbers_of
from .._util.messages import name_key

SourceWeights: TypeAlias = tuple[float, ...]
_ITER = "liveloader._samplers.mixture.MixtureSampler.__iter__"
_PROBED = 64


def is_mixture(sampler: Any) -> bool:
    """Return whether this is a `MixtureSampler`, which a subclass's own `__iter__` revokes."""
    return origin(getattr(type(sampler), "__iter__", None)) == _ITER


def sizes_of(ends: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise([0, *ends])]


def as_weights(given: Any) -> SourceWeights:
    """Return a copy of a mixture's weights, or raise unless they are valid for some sources."""
    numbers = numbers_of(given)
    if numbers.dtype.kind not in "biuf" or numbers.ndim != 1:
        raise TypeError(
            f"weights should be a list of real numbers, one for each source in the order of the "
            f"ConcatDataset, but got {name_key(given)}"
        )
    numbers = numbers.astype(np.float64)
    check_weights(numbers, "the sources' weights")
    return tuple(numbers.tolist())


def check_sources(weights: SourceWeights, ends: Sequence[int]) -> None:
    """Raise `ValueError` unless the weights fit the sources that end at these indices."""
    if len(weights) != len(ends):
        raise ValueError(
            f"got {len(weights)} weights for a ConcatDataset of {len(ends)} parts. Give one "
            "weight for each part."
        )
    is_empty = map(operator.eq, ends, (0, *ends))  # with no Python for each of many sources
    for source in itertools.compress(itertools.count(), is_empty):
        if weights[source]:
            raise ValueError(
                f"source {source} has no samples, but the weight {weights[source]}. Give it 0."
            )


def included_counts(ends: Sequence[int], excluded: Integers) -> Integers:
    """Return how many of each source's rows are not among the `excluded` indices."""
    sources = np.searchsorted(ends, excluded, "right")
    counts: Integers = sizes_of(ends) - np.bincount(sources, minlength=len(ends))[: len(ends)]
    return counts


def check_included(weights: SourceWeights, ends: Sequence[int], edits: Any) -> None:
    """Raise `ValueError` if all the rows that the weights could draw are excluded."""
    if not edits.excludes_any():
        return
    # A few rows nearly always settle it, in a time that does not grow with the exclusions.
    heaviest = weights.index(max(weights))
    start, stop = [0, *ends][heaviest : heaviest + 2]
    if not edits.are_excluded(np.arange(start, stop, (stop - start) // _PROBED + 1)).all():
        return
    if not included_counts(ends, edits.excluded())[np.flatnonzero(weights)].any():
        raise ValueError(
            "Every source with a weight above zero is excluded whole, so nothing was changed. "
            "Give a weight to another source, or revert some exclusions."
        )


class MixturePlace(NamedTuple):
    """How far a mixture has come through each of its sources."""

    seed: int
    """The seed of all the sources' shuffles."""
    places: Integers
    """The rows that each source has passed in all its shuffles so far, excluded ones too."""
    credit: Integers
    """The fraction of a row that each source is owed, in the units of `mixture_schedule.ROW`."""
    loader_seed: int | None = None
    """The loader's `seed=`, if `seed` came from that."""
    is_private: bool = False
    """Whether `seed` was drawn in this process, so that other ranks have another."""
    sizes: tuple[int, ...] = ()
    """The sizes of the sources that `places` counts in, once they are known."""

    @classmethod
    def first(cls, seed: int, sources: int) -> MixturePlace:
        return cls(seed, np.zeros(sources, np.int64), np.zeros(sources, np.int64))

    def over(self, ends: Sequence[int]) -> MixturePlace:
        """Return the place among sources that end at these indices."""
        sizes = tuple(sizes_of(ends))
        if sizes == self.sizes:
            return self
        places = _resized_places(self.places.tolist(), self.sizes or sizes, sizes)
        return self._replace(places=np.array(places, np.int64), sizes=sizes)


def _resized_places(places: Sequence[int], old: Sequence[int], new: Sequence[int]) -> list[int]:
    """Return where the sources go on. One of another size begins its next shuffle."""
    return [
        place if before == now else -(-place // max(1, before)) * now
        for place, before, now in zip(places, old, new, strict=True)
    ]


def resized_mixture(saved: Any, ends: Sequence[int]) -> Any:
    """Return a saved mixture for as many sources of other sizes. Anything else stays as it is."""
    if not isinstance(saved, Mapping) or len(saved.get("source_sizes", ())) != len(ends):
        return saved
    resized = {**saved, "source_sizes": sizes_of(ends)}
    if "places" in saved:
        resized["places"] = _resized_places(saved["places"], saved["source_sizes"], sizes_of(ends))
    return resized


class Mixing:
    """The weights and the place of a mixture. A loader has one, and so has the sampler itself."""

    def __init__(
        self, weights: SourceWeights | None = None, place: MixturePlace | None = None
    ) -> None:
        self.weights = weights
        """None while a loader goes by its sampler's weights."""
        self.find_place: Callable[[], MixturePlace | None] = lambda: place
        """Returns where the next epoch begins. The epoch that delivers puts its own here."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixing, (self.weights, self.find_place())

    def take_from(self, other: Mixing) -> None:
        self.weights, self.find_place = other.weights, other.find_place

    def save(self, sampler: Any, place: MixturePlace | None) -> dict[str, Any]:
        """Return the weights and `place` as plain values, a few numbers for each source."""
        saved = {
            "source_weights": list(self.weights or sampler.weights),
            "source_sizes": sizes_of(sampler.cumulative_sizes),
        }
        if place is None:
            return saved
        place = place.over(sampler.cumulative_sizes)
        seeds = {"seed": place.seed, "loader_seed": place.loader_seed}
        return {**saved, **seeds, "places": place.places.tolist(), "credit": place.credit.tolist()}

    @classmethod
    def load(cls, saved: Mapping[str, Any], ends: Sequence[int]) -> Mixing:
        """Return what `save` described, or raise `ValueError` if it is of other sources."""
        if list(saved["source_sizes"]) != (sizes := sizes_of(ends)):
            raise ValueError(
                f"it was saved over sources of {name_key(saved['source_sizes'])} samples, and "
                f"these have {name_key(sizes)}. Give the ConcatDataset the same parts, in the "
                "same order"
            )
        check_sources(weights := as_weights(saved["source_weights"]), ends)
        if "places" not in saved:
            return cls(weights)
        places, credit = np.array([saved["places"], saved["credit"]], np.int64)
        place = MixturePlace(saved["seed"], places, credit, saved["loader_seed"])
        return cls(weights, place.over(ends))
