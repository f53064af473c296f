"""The choice of the order and the batcher that serve a sampler."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, Sampler, SequentialSampler

from .._compat.torch_data import given_length
from .._edits.weights import is_weighted
from .batchers import Batcher, BatchSamplerBatcher, EpochSpec, FixedSizeBatcher, RandomAccessBatcher
from .groups import grouping_of
from .orders.base import Order
from .orders.permutations import SeededShuffleOrder, SequentialOrder, TorchShuffleOrder
from .orders.sampler import BatchSamplerOrder, SamplerOrder
from .orders.weighted import WeightedOrder
from .sampler_state import NOT_RANDOM, RANDOM_SAMPLERS, nested_samplers


class PlannedSampler(Sampler[int], ABC):
    """A sampler that supplies its own order, which the loader then reads in place of `__iter__`."""

    _gives_batches = False
    """Whether it yields lists of indices, and so is passed as `batch_sampler=`."""
    _is_random = True

    @abstractmethod
    def _batcher(self, spec: EpochSpec) -> Batcher | None:
        """Return the next epoch's batcher, having drawn nothing; or None to be iterated instead."""

    def _guessed_batcher(self, spec: EpochSpec, running: Order, stop: int) -> Batcher | None:
        """Return the likely batcher of the seeded epoch after `running`, which ends at `stop`.

        Neither this nor the batcher may change anything but `spec.weights`, which is a copy, or
        run the user's code. None says that this cannot be done.
        """
        return None

    def _check_fit(self, dataset: Any, outermost: Any, batch_size: int | None) -> None:
        """Raise `ValueError` if a loader would break this sampler's promises.

        `outermost` is what the loader iterates over for keys: this sampler, or a wrapper of it.
        """

    def _resized(self, batch_size: int, spec: EpochSpec | None = None) -> PlannedSampler:
        """Return the sampler to use with another batch size, or raise `ValueError`."""
        return self


def as_planned(sampler: Any) -> PlannedSampler | None:
    """Return the sampler if it supplies its order, which a subclass's own `__iter__` revokes."""
    if not isinstance(sampler, PlannedSampler):
        return None
    supplier = next(kind for kind in type(sampler).__mro__ if "_batcher" in vars(kind))
    return sampler if type(sampler).__iter__ is supplier.__iter__ else None  # type: ignore[attr-defined]


def plans_batches(batch_sampler: Any) -> bool:
    """Return whether a batch sampler supplies its order, with a batch for each rank in a step."""
    planned = as_planned(batch_sampler)
    return planned is not None and planned._gives_batches


def check_fit(dataset: Any, sampler: Any, batch_sampler: Any) -> None:
    """Raise `ValueError` unless every sampler that supplies its order fits the loader."""
    if (planned := as_planned(batch_sampler)) is not None and plans_batches(planned):
        planned._check_fit(dataset, batch_sampler, None)
        return
    if planned is not None:
        raise ValueError(
            f"A {type(batch_sampler).__name__} gives indices, not lists of them. Pass it as "
            f"sampler=, with batch_size={getattr(batch_sampler, 'batch_size', '')}."
        )
    outermost = sampler if batch_sampler is None else getattr(batch_sampler, "sampler", None)
    for inner in nested_samplers(outermost):
        if (planned := as_planned(inner)) is not None:
            if planned._gives_batches and inner is outermost and batch_sampler is not None:
                raise ValueError(
                    f"A {type(inner).__name__} gives whole batches. Pass it as batch_sampler=, "
                    "without batch_size=."
                )
            planned._check_fit(dataset, outermost, getattr(batch_sampler, "batch_size", None))


def batcher_for(sampler: Any, spec: EpochSpec, *, gives_batches: bool) -> Batcher:
    """Return the batcher of a sampler's next epoch, or of a batch sampler's. Nothing is drawn."""
    seed, planned = spec.seed, as_planned(sampler)
    is_planned = planned is not None and planned._gives_batches == gives_batches
    if planned is not None and is_planned and (batcher := planned._batcher(spec)):
        return batcher
    if gives_batches:
        return BatchSamplerBatcher(BatchSamplerOrder(sampler, seed), spec)
    if type(sampler) is SequentialSampler:
        return RandomAccessBatcher(SequentialOrder(spec.length or len(sampler)), spec)
    if type(sampler) is RandomSampler and not sampler.replacement and not given_length(sampler):
        length = spec.length or len(sampler)
        if seed is None:
            return RandomAccessBatcher(TorchShuffleOrder(length, sampler.generator), spec)
        return RandomAccessBatcher(SeededShuffleOrder(length, seed), spec)
    source = sampler
    if seed is not None and type(sampler) in RANDOM_SAMPLERS:
        source = copy.copy(sampler)
        vars(source)["generator"] = torch.Generator().manual_seed(seed)
    order = SamplerOrder(source, seed, forgets=not is_weighted(sampler))
    if is_weighted(sampler):
        return FixedSizeBatcher(WeightedOrder(order, sampler, seed, spec.weights), spec)
    grouping = grouping_of(sampler, spec.dataset) if spec.rank.world_size > 1 else None
    return FixedSizeBatcher(order, spec, grouping.size if grouping else 1)


def guessed_batcher(sampler: Any, spec: EpochSpec, running: Order, stop: int) -> Batcher | None:
    """Return what `batcher_for` is likely to give next, or None if asking could be noticed."""
    if (planned := as_planned(sampler)) is not None:
        return planned._guessed_batcher(spec, running, stop)
    if type(sampler) is DistributedSampler:
        sampler = copy.copy(sampler)
        sampler.epoch += 1  # as the training loop is about to ask
    elif type(sampler) not in (*RANDOM_SAMPLERS, *NOT_RANDOM):
        return None
    return batcher_for(sampler, spec._replace(length=running.stored_length), gives_batches=False)
