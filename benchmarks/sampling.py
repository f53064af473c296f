"""Identity batches, live weights and negatives."""

from __future__ import annotations

import functools
import importlib.util
import random
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, WeightedRandomSampler

from examples.recommender import made_up_ratings, read_ratings
from liveloader import DataLoader, Negatives, RandomIdentitySampler

from .harness import WORKERS, Options, TorchLoader, epoch_of, race, show


def identities(options: Options) -> None:
    """From the labels to the last of an epoch's indices."""

    def ours(labels: np.ndarray) -> None:
        deque(RandomIdentitySampler(labels, 64, 4, labels=labels), maxlen=0)

    def theirs(labels: np.ndarray, length: int) -> None:
        """Without `batch_size`, with which it would shuffle all identities for every batch."""
        from pytorch_metric_learning.samplers import MPerClassSampler

        deque(MPerClassSampler(labels, 4, length_before_new_iter=length), maxlen=0)

    generator = np.random.default_rng(0)
    small, large = (generator.integers(count // 10, size=count) for count in (10**6, 10**7))
    contenders: dict[str, Callable[[], object]] = {
        "liveloader": functools.partial(ours, small),
        "liveloader, ten times the size": functools.partial(ours, large),
    }
    if importlib.util.find_spec("pytorch_metric_learning"):
        length = len(RandomIdentitySampler(small, 64, 4, labels=small))
        contenders["MPerClassSampler"] = functools.partial(theirs, small, length)
    seconds = race(contenders, options.rounds)
    show("Planning 1M samples of 100,000 identities", seconds, "liveloader")


def reweight(options: Options) -> None:
    print("\nA reweight of 256 items after every batch, and the batch that follows")
    for replacement in (True, False):
        for count in (10**5, 10**7):
            sampler = WeightedRandomSampler(torch.rand(count), count, replacement)
            loader = DataLoader(TensorDataset(torch.arange(count)), 256, sampler=sampler)
            iterator, calls, batches = iter(loader), [], []
            (indices,) = next(iterator)
            for losses in torch.rand(100 * min(options.rounds, 3), 256):
                started = time.perf_counter()
                loader.reweight(indices, losses)
                calls.append(time.perf_counter() - started)
                (indices,) = next(iterator)
                batches.append(time.perf_counter() - started - calls[-1])
            call, batch = (statistics.median(times) * 1e3 for times in (calls, batches))
            print(
                f"  {count:>10,} items, {replacement=!s:<5}  {call:.2f} ms and {batch:.2f} ms; "
                f"the first time {calls[0] * 1e3:.0f} ms and {batches[0] * 1e3:.0f} ms"
            )


class Rejecting(Dataset):
    """The usual way, in plain Python numbers, which is its quickest form."""

    def __init__(self, users: Tensor, items: Tensor) -> None:
        self.pairs, self.items = (
            list(zip(users.tolist(), items.tolist(), strict=True)),
            items.tolist(),
        )
        self.seen = defaultdict(set)
        for user, item in self.pairs:
            self.seen[user].add(item)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[int, int, Tensor]:
        (user, item), negatives = self.pairs[index], []
        while len(negatives) < 4:
            if (candidate := random.choice(self.items)) not in self.seen[user]:
                negatives.append(candidate)
        return user, item, torch.tensor(negatives)


def negatives(options: Options) -> None:
    users, items = read_ratings(options.ratings) if options.ratings else made_up_ratings()
    usual, table = Rejecting(users, items), TensorDataset(users, items)
    unseen, loaders = Negatives(4, fields=1, unseen=(0, 1)), {}
    for count in (0, WORKERS):
        loaders[f"torch, {count} workers"] = TorchLoader(usual, 1024, True, num_workers=count)
        loaders[f"liveloader, {count} workers"] = DataLoader(
            table, 1024, True, num_workers=count, negatives=unseen
        )
    next(iter(loaders["liveloader, 0 workers"]))  # loads the kernel
    seconds = race({name: epoch_of(loader) for name, loader in loaders.items()}, options.rounds)
    best = min((name for name in seconds if name.startswith("torch")), key=seconds.__getitem__)
    show("Ratings with 4 unseen items each, batch 1024", seconds, best, len(table))
