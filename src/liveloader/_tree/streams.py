"""Inspecting how an iterable dataset is sharded, and whether its state resumes it exactly."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist

from .._types import is_stateful
from .search import objects_in

_WORLD_SIZES = ("world_size", "num_replicas", "num_processes")
_RANKS = ("rank", "process_index")


def resumes_by_state(dataset: Any, *, for_other_rank: bool = False) -> bool:
    """Return whether the dataset has a `state_dict` that is not known to lose samples.

    The state of a Hugging Face stream leaves out the samples that wait in its shuffle buffer, and
    holds a place in one rank's shards.
    """
    if not is_stateful(dataset):
        return False
    near = objects_in(dataset, lambda _: None)
    waiting = [each for each in near if str(type(each).__module__).startswith("datasets.")]
    seen = set(map(id, waiting))
    while waiting:  # a chain of maps and filters may be deeper than that search goes
        if "BufferShuffled" in type(step := waiting.pop()).__name__ or for_other_rank:
            return False
        for name, value in getattr(step, "__dict__", {}).items():
            if "ex_iterable" in name:
                parts = value if isinstance(value, list) else [value]
                waiting += [part for part in parts if id(part) not in seen]
                seen.update(map(id, parts))
    return True


def shard_of(dataset: Any) -> tuple[int, int]:
    """Return the rank and the world size by which the dataset may pick its shard."""
    for holder in objects_in(dataset, lambda _: None):
        attributes = getattr(holder, "__dict__", {})
        rank, size = (
            next((attributes[n] for n in names if type(attributes.get(n)) is int), None)
            for names in (_RANKS, _WORLD_SIZES)
        )
        if rank is not None and size is not None and size > 1:
            return rank, size
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    given_rank, given_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    rank = int(given_rank) if given_rank.isdecimal() else 0
    return rank, int(given_size) if given_size.isdecimal() else 1
