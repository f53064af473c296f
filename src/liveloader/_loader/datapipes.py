"""DataPipe support as in torch's loader: one shuffle seed for all ranks, and sharding."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, get_worker_info, graph_settings

from .._plan.orders.base import draw_seed
from .process_groups import all_gather, whole_world

Init = Callable[[int], None]


def shared_seed(dataset: Any, generator: torch.Generator | None) -> int | None:
    if not isinstance(dataset, IterDataPipe):
        return None
    seed = draw_seed(generator)
    return int(all_gather(whole_world(), seed)[0]) if _has_group() else seed


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _own_shard() -> tuple[int, int]:
    """Return the world size and this process's rank."""
    return (dist.get_world_size(), dist.get_rank()) if _has_group() else (1, 0)


def shard_in_place(dataset: Any) -> None:
    """Shard a DataPipe over the ranks, for a loader without workers."""
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(dataset, *_own_shard())


def sharding_init(dataset: Any, worker_init_fn: Init | None) -> Init | None:
    if not isinstance(dataset, IterDataPipe | MapDataPipe):
        return worker_init_fn
    return functools.partial(_shard_in_worker, worker_init_fn, *_own_shard())


def _shard_in_worker(then: Init | None, ranks: int, rank: int, worker: int) -> None:
    # Consecutive samples go to consecutive ranks, as in torch, so that ranks get equal counts.
    info: Any = get_worker_info()
    graph_settings.apply_sharding(info.dataset, ranks * info.num_workers, worker * ranks + rank)
    if then is not None:
        then(worker)
