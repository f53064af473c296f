"""One plan over many ranks."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision.transforms import Compose, TrivialAugmentWide

from liveloader import DataLoader

from .data import cifar10, recipe
from .harness import Options, Run, epoch_of, show

Share = Callable[[int, int], Run]
"""Takes a rank and the world size, and gives what does that rank's part of an epoch."""


def ranks(options: Options) -> None:
    steps = recipe().transforms
    strong = Compose([*steps[:2], TrivialAugmentWide(), *steps[2:]])
    datasets = cifar10(options.data, recipe()), cifar10(options.data, strong)
    for dataset in datasets:
        next(iter(DataLoader(dataset, 512)))
    jobs: dict[str, tuple[Share, int]] = {
        "The CIFAR-10 recipe": (functools.partial(_share_of_epoch, datasets[0]), 5),
        "The same with TrivialAugment": (functools.partial(_share_of_epoch, datasets[1]), 1),
        "The machine's own gain, on arithmetic without a loader": (_share_of_arithmetic, 1),
    }
    rounds = [
        {name: [_seconds_on(size, *job) for size in (1, 2)] for name, job in jobs.items()}
        for _ in range(3 * options.rounds)
    ]
    for name in jobs:
        one, two = map(statistics.median, zip(*(timed[name] for timed in rounds), strict=True))
        show(f"{name}, one thread a rank", {"1 rank": one, "2 ranks": two}, "1 rank")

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


def _share_of_epoch(dataset: Any, rank: int, world_size: int) -> Run:
    return epoch_of(DataLoader(dataset, 128, True, seed=0, distributed=(rank, world_size)))


def _share_of_arithmetic(rank: int, world_size: int) -> Run:
    """It stays in the processor's cache, so ranks can only be in each other's way on a core."""
    values, results = np.ones((2, 4096), np.float32)

    def run() -> None:
        for _ in range(100_000 // world_size):
            np.exp(values, out=results)

    return run


def _seconds_on(world_size: int, share: Share, epochs: int) -> float:
    """The seconds of the slowest rank's epoch, once all processes have started and run one."""
    fork = multiprocessing.get_context("fork")
    all_ready, results = fork.Barrier(world_size), fork.SimpleQueue()

    def work(rank: int) -> None:
        run = share(rank, world_size)
        run()
        all_ready.wait()
        started = time.perf_counter()
        for _ in range(epochs):
            run()
        results.put((time.perf_counter() - started) / epochs)

    processes = [fork.Process(target=work, args=(rank,)) for rank in range(world_size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return max(results.get() for _ in processes)


def _first_batches(loader: Any, count: int = 50) -> float:
    started = time.perf_counter()
    epoch_of(itertools.islice(loader, count))()
    return (time.perf_counter() - started) / count
