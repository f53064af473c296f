"""Looking into samplers: what they wrap and what they hold."""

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

SIZE_NAME = re.compile(r"batch_?size|^_?bs$|_per_gpu$", re.IGNORECASE)
RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
NOT_RANDOM = (list, tuple, range, np.ndarray, torch.Tensor, data.SequentialSampler)


def own_batch_size(sampler: Any) -> tuple[Any, str] | None:
    """Return a sampler, at any depth, that holds a batch size, and that as `name=value`."""
    for inner in nested_samplers(sampler):
        for name, value in _attributes(inner).items():
            if SIZE_NAME.search(name) and isinstance(value, int):
                return inner, f"{name}={value}"
    return None


def nested_samplers(*samplers: Any) -> Iterator[Any]:
    """These samplers and those that they wrap, at any depth, each once."""
    waiting, seen = list(samplers), set()
    while waiting:
        current = waiting.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        yield current
        for name, value in _attributes(current).items():
            by_name = "sampler" in name.lower()
            many = isinstance(value, list | tuple) and value and _is_sampler(value[0], by_name)
            for inner in value if many else [value]:
                if _is_sampler(inner, by_name):
                    waiting.append(inner)
                elif isinstance(inner, Dataset):  # Lightning and Catalyst wrap a sampler in one
                    waiting.extend(v for v in _attributes(inner).values() if isinstance(v, Sampler))


def _is_sampler(value: Any, by_name: bool) -> bool:
    return isinstance(value, Sampler) or (by_name and hasattr(value, "__iter__"))


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def uses_globals(sampler: Any) -> bool:
    """False only where we know that it draws nothing from the global generators."""
    if type(sampler) in RANDOM_SAMPLERS:
        return sampler.generator is None
    return type(sampler) not in (*NOT_RANDOM, data.DistributedSampler)


def is_plain_sampler(sampler: Any) -> bool:
    """Whether a sampler iterates as one of torch's or a sequence does, with no other code."""
    kinds = *RANDOM_SAMPLERS, *NOT_RANDOM, data.DistributedSampler
    return any(getattr(type(sampler), "__iter__", None) is kind.__iter__ for kind in kinds)


def shards_of(sampler: Any) -> int:
    """The number of ranks over which a foreign sampler shards, as far as it shows."""
    for inner in nested_samplers(sampler):
        for name in ("num_replicas", "num_processes", "world_size"):
            if type(count := _attributes(inner).get(name)) is int:
                return count
    return 1


def rank_of(sampler: Any) -> int:
    """The share that a foreign sampler takes, if it shards."""
    for inner in nested_samplers(sampler):
        for name in ("rank", "process_index"):
            if isinstance(rank := _attributes(inner).get(name), int):
                return rank
    ours = type(sampler) in (data.SequentialSampler, data.RandomSampler)
    return dist.get_rank() if not ours and dist.is_available() and dist.is_initialized() else 0


def _settings(sampler: Any, unmade: bool = False) -> Iterator[tuple[Any, str]]:
    """The attributes that decide what a sampler's next epoch is: its generators and its epoch."""
    for inner in nested_samplers(sampler):
        for name, value in sorted(_attributes(inner).items()):
            unsaved = value is torch.default_generator or isinstance(value, random.SystemRandom)
            own_generator = isinstance(value, GENERATORS) and not unsaved
            own_generator |= unmade and name == "generator" and value is None
            if own_generator or (name == "epoch" and isinstance(value, int)):
                yield inner, name


def save_sampler(sampler: Any) -> list[Any]:
    values = [getattr(holder, name) for holder, name in _settings(sampler)]
    return [value if isinstance(value, int) else state_of(value) for value in values]


def _settings_for(sampler: Any, saved: list[Any]) -> list[tuple[Any, str]] | None:
    """Some samplers make their generator at their first epoch, so a new one may lack it."""
    for unmade in (False, type(sampler) not in RANDOM_SAMPLERS):
        if len(settings := list(_settings(sampler, unmade))) == len(saved):
            return settings
    return None


def fits_sampler(sampler: Any, saved: list[Any]) -> bool:
    return _settings_for(sampler, saved) is not None


def restore_sampler(sampler: Any, saved: list[Any]) -> None:
    """It does nothing if `saved` does not fit."""
    for (holder, name), state in zip(_settings_for(sampler, saved) or (), saved, strict=False):
        if isinstance(state, int):
            setattr(holder, name, state)
            continue
        if getattr(holder, name) is None:
            setattr(holder, name, torch.Generator())
        set_state(getattr(holder, name), state)
