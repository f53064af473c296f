"""The inspection of users' samplers: what they wrap, and the random state that they hold."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import Dataset, Sampler

from .._util.rng import GENERATORS, set_state, state_of
from .._util.values import walk

SIZE_NAME = re.compile(r"batch_?size|^_?bs$|_per_gpu$", re.IGNORECASE)
DATASET_NAMES = "data_source", "dataset"
RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
NOT_RANDOM = (list, tuple, range, np.ndarray, torch.Tensor, data.SequentialSampler)


def nested_samplers(*samplers: Any) -> Iterator[Any]:
    """Yield these samplers and those that they wrap, at any depth, each once."""
    return walk(samplers, wrapped_samplers)


def wrapped_samplers(sampler: Any) -> Iterator[Any]:
    """Yield the samplers that this one holds itself."""
    for name, value in attributes_of(sampler).items():
        by_name = "sampler" in name.lower()
        many = isinstance(value, list | tuple) and value and _is_sampler(value[0], by_name)
        for inner in value if many else [value]:
            if _is_sampler(inner, by_name):
                yield inner
            elif isinstance(inner, Dataset):  # Lightning and Catalyst wrap a sampler in one
                yield from (v for v in attributes_of(inner).values() if isinstance(v, Sampler))


def _is_sampler(value: Any, by_name: bool) -> bool:
    return isinstance(value, Sampler) or (by_name and hasattr(value, "__iter__"))


def attributes_of(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def whole_numbers_of(sampler: Any, names: re.Pattern[str]) -> dict[str, int]:
    """Return a sampler's attributes that are integers, and whose names match."""
    return {
        name: int(value)
        for name, value in attributes_of(sampler).items()
        if (type(value) is int or isinstance(value, np.integer)) and names.search(name)
    }


def uses_globals(sampler: Any) -> bool:
    """Return False if the sampler is known to draw nothing from the global generators."""
    if type(sampler) in RANDOM_SAMPLERS:
        return sampler.generator is None
    return type(sampler) not in (*NOT_RANDOM, data.DistributedSampler)


def is_plain_sampler(sampler: Any) -> bool:
    """Return whether a sampler iterates with only the code of torch or of a sequence."""
    kinds = *RANDOM_SAMPLERS, *NOT_RANDOM, data.DistributedSampler
    return any(getattr(type(sampler), "__iter__", None) is kind.__iter__ for kind in kinds)


def shards_of(sampler: Any) -> int:
    """Return the number of ranks over which a user's sampler shards, as far as that shows."""
    for inner in nested_samplers(sampler):
        for name in ("num_replicas", "num_processes", "world_size"):
            if type(count := attributes_of(inner).get(name)) is int:
                return count
    return 1


def rank_of(sampler: Any) -> int:
    """Return the rank whose shard a user's sampler takes, if the sampler shards."""
    for inner in nested_samplers(sampler):
        for name in ("rank", "process_index"):
            if isinstance(rank := attributes_of(inner).get(name), int):
                return rank
    is_builtin = type(sampler) in (data.SequentialSampler, data.RandomSampler)
    return (
        dist.get_rank() if not is_builtin and dist.is_available() and dist.is_initialized() else 0
    )


def _state_attributes(sampler: Any, with_unset: bool = False) -> Iterator[tuple[Any, str]]:
    """Yield the attributes that decide a sampler's next epoch: its generators and its epoch."""
    for inner in nested_samplers(sampler):
        for name, value in sorted(attributes_of(inner).items()):
            unsaved = value is torch.default_generator or isinstance(value, random.SystemRandom)
            own_generator = isinstance(value, GENERATORS) and not unsaved
            own_generator |= with_unset and name == "generator" and value is None
            if own_generator or (name == "epoch" and isinstance(value, int)):
                yield inner, name


def save_sampler(sampler: Any) -> list[Any]:
    values = [getattr(holder, name) for holder, name in _state_attributes(sampler)]
    return [value if isinstance(value, int) else state_of(value) for value in values]


def _attributes_for(sampler: Any, saved: list[Any]) -> list[tuple[Any, str]] | None:
    """Return the attributes that `saved` fits, or None. A generator may be yet to be made."""
    for with_unset in (False, type(sampler) not in RANDOM_SAMPLERS):
        if len(attributes := list(_state_attributes(sampler, with_unset))) == len(saved):
            return attributes
    return None


def fits_sampler(sampler: Any, saved: list[Any]) -> bool:
    return _attributes_for(sampler, saved) is not None


def restore_sampler(sampler: Any, saved: list[Any]) -> None:
    """Put back a sampler's generators and epoch, or do nothing if `saved` does not fit."""
    for (holder, name), state in zip(_attributes_for(sampler, saved) or (), saved, strict=False):
        if isinstance(state, int):
            setattr(holder, name, state)
            continue
        if getattr(holder, name) is None:
            setattr(holder, name, torch.Generator())
        set_state(getattr(holder, name), state)
