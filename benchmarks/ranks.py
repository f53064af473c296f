"""One plan over many ranks."""

from __future__ import annotations

import itertools
import multiprocessing
import statistics
import time
import tracemalloc
from typing import Any

import torch

from liveloader import DataLoader

from .data import cifar10, recipe
from .harness import Options, epoch_of, race, show

_EPOCHS = 10


def ranks(options: Options) -> None:
    dataset = cifar10(options.data, recipe())

    def run(rank: int, world_size: int) -> None:
        loader = DataLoader(dataset, 128, True, seed=0, distributed=(rank, world_size))
        for _ in range(_EPOCHS):
            epoch_of(loader)()

    def together(world_size: int) -> Any:
        def start_and_join() -> None:
            fork = multiprocessing.get_context("fork")
            processes = [fork.Process(target=run, args=(r, world_size)) for r in range(world_size)]
            for process in processes:
                process.start()
            for process in processes:
                process.join()

        return start_and_join

    next(iter(DataLoader(dataset)))
    seconds = race({"1 rank": together(1), "2 ranks": together(2)}, options.rounds)
    show("The CIFAR-10 recipe, one thread a rank", seconds, "1 rank", _EPOCHS * len(dataset))

    print("\nA rank's batches of 256, from a seeded shuffle")
    for length, world_size in ((10**6, 1), (10**9, 1), (10**9, 1024), (10**9, 65536)):
        items = torch.zeros(1).expand(length)
        loader = DataLoader(items, 256, True, seed=0, distributed=(world_size // 2, world_size))
        times = [_first_batches(loader) for _ in range(options.rounds)]
        tracemalloc.start()
        _first_batches(loader)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        each = statistics.median(times) * 1e3
        print(
            f"  {length:>13,} items, {world_size:>6,} ranks {each:.2f} ms each, {peak / 1e6:.2f} MB"
        )


def _first_batches(loader: Any, count: int = 50) -> float:
    started = time.perf_counter()
    epoch_of(itertools.islice(loader, count))()
    return (time.perf_counter() - started) / count
