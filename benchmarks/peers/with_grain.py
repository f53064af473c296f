"""Grain's datasets and prefetching, over batches made by hand."""

from __future__ import annotations

from functools import lru_cache, partial

import grain
import numpy as np
from absl import flags

from ..harness import WORKERS
from .work import Endless, Loader, Shuffled, Ways, Work, tensors


def _own_order(work: Work) -> grain.MapDataset:
    indices = grain.MapDataset.range(len(work)).shuffle(seed=0)
    return indices.batch(work.batch_size, batch_fn=np.array).repeat()


def _numpy_order(work: Work) -> grain.MapDataset:
    """Grain's shuffle computes one index at a time, which bounds the quick workloads."""
    epoch = lru_cache(2)(lambda _: list(Shuffled(work)))
    count = len(epoch(0))
    places = grain.MapDataset.range(count).repeat()
    return places.map_with_index(lambda step, place: epoch(step // count)[place])


def _loader(work: Work, order: grain.MapDataset, threads: int = 0, processes: int = 0) -> Loader:
    flags.FLAGS.mark_as_parsed()  # Grain's workers expect a program started by absl
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    batches = order.map(work.by_hand().__getitem__).to_iter_dataset(reading)
    if processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(processes, 2))
    stream = iter(batches)
    return Endless(map(tensors, stream), work, stream.close)


def batched(work: Work) -> Ways:
    own = partial(_loader, work, _own_order(work))
    ways = {
        f"{WORKERS} threads": partial(own, threads=WORKERS),
        f"{WORKERS} processes": partial(own, processes=WORKERS),
    }
    if work.name != "photos":
        ways["0 workers, shuffled by NumPy"] = partial(_loader, work, _numpy_order(work))
    return ways
