"""The sampler that mixes the parts of a `ConcatDataset` in given proportions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .._edits.mixing import Mixing, MixturePlace, SourceWeights, as_weights, check_sources
from .._plan.batchers import EpochSpec
from .._plan.orders.base import Order, draw_seed
from .._plan.samplers import PlannedSampler
from .._tree.parts import source_ends
from .._util.messages import whole_number
from .mixture_keys import Exclusions, MixedKeys, MixtureTerms
from .mixture_order import MixtureBatcher

_LISTED = 4096


class MixtureSampler(PlannedSampler):
    """A sampler that interleaves the parts of a `ConcatDataset`, its sources, by their weights.

    The sources take turns, and are not drawn at random, so every batch has the mixture. Each goes
    through a shuffle of its rows, and begins another only when all have come, however many epochs
    that takes. In liveloader's loader, `loader.remix(weights)` shows in the very next batch.

    Args:
        concat_dataset: A `ConcatDataset`, or a `TransformedDataset` around one.
        weights: Each source's share of the rows, whatever its size. They need not sum to 1, and 0
            pauses a source.
        num_samples: The length of an epoch. By default it is that of the dataset.
        generator: Gives the seed of the shuffles, once, in place of torch's global generator.
    """

    _has_own_length = True  # as far as an older pickle shows

    def __init__(
        self,
        concat_dataset: Any,
        weights: Sequence[float] | torch.Tensor,
        num_samples: int | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        if (ends := source_ends(concat_dataset)) is None:
            raise TypeError(
                f"MixtureSampler mixes the parts of a ConcatDataset, but got a "
                f"{type(concat_dataset).__name__}. Pass ConcatDataset([first, second]), and put "
                "any Subset around a part."
            )
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(f"generator should be a torch.Generator or None, but got {generator!r}")
        self.cumulative_sizes, self.generator = ends, generator
        self._mixing, self.weights = Mixing(), weights
        self.num_samples = whole_number(
            "num_samples", ends[-1] if num_samples is None else num_samples
        )
        self._has_own_length = num_samples is not None
        self._position = 0
        """The number of indices that the latest iteration has given, or 0 once it has given all."""
        self._is_loaded = False

    @property
    def weights(self) -> SourceWeights:
        """Each source's weight. In torch's loader, assigning them shows in the next epoch."""
        assert self._mixing.weights is not None
        return self._mixing.weights

    @weights.setter
    def weights(self, given: Sequence[float] | torch.Tensor) -> None:
        check_sources(weights := as_weights(given), self.cumulative_sizes)
        self._mixing.weights = weights

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        ends, length = self.cumulative_sizes, len(self)
        position = self._position if self._is_loaded else 0
        self._is_loaded, place = False, self._mixing.find_place()
        if place is None:
            place = MixturePlace.first(draw_seed(self.generator), len(ends))
        exclusions = Exclusions(ends)
        terms = MixtureTerms(exclusions.shares(self.weights), exclusions, length)
        mixed = MixedKeys(ends, place._replace(is_private=True), position, terms)

        def find_place() -> MixturePlace:
            return mixed.place_at(position)

        while keys := mixed.keys(position, position + _LISTED).tolist():
            mixed.forget(position)
            for key in keys:
                position += 1
                self._position, self._mixing.find_place = position % length, find_place
                yield key

    def state_dict(self) -> dict[str, Any]:
        """Return the weights and places, for loaders such as torchdata's. liveloader's has them."""
        return {"position": self._position, **self._mixing.save(self, self._mixing.find_place())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on after the last index that had been given."""
        try:
            loaded = Mixing.load(state, self.cumulative_sizes)
        except ValueError as error:
            raise ValueError(f"This state does not fit this sampler: {error}.") from error
        self._mixing.take_from(loaded)
        self._position, self._is_loaded = state["position"], True

    def _resize_sources(self, ends: tuple[int, ...]) -> None:
        """Follow sources whose files have changed."""
        check_sources(self.weights, ends)
        if not self._has_own_length and self.num_samples == self.cumulative_sizes[-1]:
            self.num_samples = ends[-1]
        self.cumulative_sizes = ends

    def _batcher(self, spec: EpochSpec) -> MixtureBatcher:
        return MixtureBatcher(self, spec, self._mixing)

    def _guessed_batcher(self, spec: EpochSpec, running: Order, stop: int) -> MixtureBatcher:
        _, place = running.carried_over(stop)
        spec.weights.mixing.find_place = lambda: place
        return self._batcher(spec)

    def _check_fit(self, dataset: Any, outermost: Any, batch_size: int | None) -> None:
        total = self.cumulative_sizes[-1]
        if outermost is self and hasattr(dataset, "__len__") and len(dataset) != total:
            raise ValueError(
                f"The MixtureSampler was made for a ConcatDataset of {total} samples, but the "
                f"loader's dataset has {len(dataset)}. Give both the same dataset."
            )
