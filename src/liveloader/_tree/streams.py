"""Inspecting how an iterable dataset is sharded, and whether its state resumes it exactly."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from .._types import is_stateful
from .._util.values import walk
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
    near = [o for o in objects_in(dataset) if str(type(o).__module__).startswith("datasets.")]
    steps = walk(near, _earlier_steps)  # a chain of maps may be deeper than that search goes
    return not any(for_other_rank or "BufferShuffled" in type(step).__name__ for step in steps)


def _earlier_steps(step: Any) -> Iterator[Any]:
    for name, value in getattr(step, "__dict__", {}).items():
        if "ex_iterable" in name:
            yield from value if isinstance(value, list) else [value]


def shard_of(dataset: Any) -> tuple[int, int]:
    """Return the rank and the world size by which the dataset may pick its shard."""
    for holder in objects_in(dataset):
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
