"""What torch's loader does for a DataPipe: one shuffle seed for all ranks, and sharding."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, dataloader, graph_settings

Init = Callable[[int], None]


def is_shuffled_by_seed(dataset: Any) -> bool:
    return isinstance(dataset, IterDataPipe)


def shared_seed(dataset: Any, generator: torch.Generator | None) -> int | None:
    if not is_shuffled_by_seed(dataset):
        return None
    group = (
        dist.new_group(backend="gloo") if dist.is_available() and dist.is_initialized() else None
    )
    try:
        return int(dataloader._share_dist_seed(generator, group))
    finally:
        if group is not None:
            dist.destroy_process_group(group)


def shard_in_place(dataset: Any) -> None:
    """For a loader without workers."""
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(dataset, *dataloader._get_distributed_settings())


def sharding_init(dataset: Any, worker_init_fn: Init | None) -> Init | None:
    if not isinstance(dataset, IterDataPipe | MapDataPipe):
        return worker_init_fn
    settings = dataloader._get_distributed_settings()
    return functools.partial(dataloader._sharding_worker_init_fn, worker_init_fn, *settings)
