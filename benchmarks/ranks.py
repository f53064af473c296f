"""One plan over many ranks."""

from __future__ import annotations

import itertools
import multiprocessing
import statistics
import time
import tracemalloc
from typing import Any

import torch
from torchvision.transforms import Compose, TrivialAugmentWide

from liveloader import DataLoader

from .data import cifar10, recipe
from .harness import Options, epoch_of, show


def ranks(options: Options) -> None:
    steps = recipe().transforms
    strong = Compose([*steps[:2], TrivialAugmentWide(), *steps[2:]])
    for name, transform, epochs in (("recipe", recipe(), 5), ("recipe, TrivialAugment", strong, 1)):
        dataset = cifar10(options.data, transform)
        next(iter(DataLoader(dataset, 512)))
        rounds = range(3 * options.rounds)
        timed = [[_epoch_on(dataset, size, epochs) for size in (1, 2)] for _ in rounds]
        one, two = map(statistics.median, zip(*timed, strict=True))
        seconds = {"1 rank": one, "2 ranks": two}
        show(f"The CIFAR-10 {name}, one thread a rank", seconds, "1 rank", len(dataset))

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


def _epoch_on(dataset: Any, world_size: int, epochs: int) -> float:
    """The seconds of the slowest rank's epoch, once all processes have started and run one."""
    fork = multiprocessing.get_context("fork")
    all_ready, results = fork.Barrier(world_size), fork.SimpleQueue()

    def work(rank: int) -> None:
        run = epoch_of(DataLoader(dataset, 128, True, seed=0, distributed=(rank, world_size)))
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
