"""Which order serves a sampler."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler

from .._compat.torch_data import given_length
from .orders.blocks import BlockShuffleOrder, BlockShuffler
from .orders.identity import iterates_as_shipped
from .orders.permutations import Order, SeededShuffleOrder, SequentialOrder, TorchShuffleOrder
from .orders.sampler import BatchSamplerOrder, SamplerOrder
from .orders.weighted import WeightedOrder
from .sampler_state import RANDOM_SAMPLERS
from .weights import Weights, is_weighted


def order_of(
    sampler: Any, seed: int | None, length: int | None, weights: Weights, *, grouped: bool
) -> Order:
    """The next epoch of a sampler, or of a batch sampler if `grouped`. Draws nothing yet.

    With a `seed`, which is the epoch's own, the order depends on no generator of the user's.
    `length` is that of a saved epoch, during which the dataset may have grown.
    """
    if grouped:
        return BatchSamplerOrder(sampler, seed)
    if type(sampler) is SequentialSampler:
        return SequentialOrder(length or len(sampler))
    if type(sampler) is RandomSampler and not sampler.replacement and not given_length(sampler):
        length = length or len(sampler)
        return (
            TorchShuffleOrder(length, sampler.generator)
            if seed is None
            else SeededShuffleOrder(length, seed)
        )
    if isinstance(sampler, BlockShuffler) and iterates_as_shipped(sampler):
        return BlockShuffleOrder(sampler, seed)
    source = sampler
    if seed is not None and type(sampler) in RANDOM_SAMPLERS:
        source = copy.copy(sampler)
        vars(source)["generator"] = torch.Generator().manual_seed(seed)
    if is_weighted(sampler):
        return WeightedOrder(SamplerOrder(source, seed, forgets=False), sampler, seed, weights)
    return SamplerOrder(source, seed)
