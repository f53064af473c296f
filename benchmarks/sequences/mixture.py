"""Mixtures: the cost of `remix`, of a state, and of the order beside a plain shuffle."""

from __future__ import annotations

import itertools
import pickle
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, TensorDataset

from liveloader import DataLoader, FileDataset, MixtureSampler

from ..data import cifar10, recipe
from ..harness import Options, TorchLoader, epoch_of, race, show
from .corpus import documents

_WINDOW, _BATCH = 256, 64


def mixture(options: Options) -> None:
    _remix(options)
    _corpora(options)
    _unlike_parts(options)


def _remix(options: Options) -> None:
    print("\nA remix after every batch of 256, and the batch that follows")
    for sources, rows in ((3, 10**4), (3, 10**10), (100, 10**7)):
        dataset = ConcatDataset([TensorDataset(torch.zeros(1).expand(rows))] * sources)
        loader = DataLoader(dataset, 256, sampler=MixtureSampler(dataset, [1] * sources, 10**9))
        iterator, calls, batches = iter(loader), [], []
        for weights in torch.rand(100 * min(options.rounds, 3), sources):
            started = time.perf_counter()
            loader.remix(weights)
            calls.append(time.perf_counter() - started)
            next(iterator)
            batches.append(time.perf_counter() - started - calls[-1])
        call, batch = (statistics.median(times) * 1e3 for times in (calls, batches))
        print(
            f"  {sources:>3} sources of {rows:>14,} rows  {call:.3f} ms and {batch:.2f} ms; "
            f"a state has {len(pickle.dumps(loader.state_dict())):,} bytes"
        )


def _corpora(options: Options) -> None:
    tokens = np.concatenate(documents()).astype(np.int64)
    windows = tokens[: len(tokens) // _WINDOW * _WINDOW].reshape(-1, _WINDOW)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.npy") for number in range(3)]
        cuts = [len(windows) * 7 // 10, len(windows) * 9 // 10]
        for path, part in zip(paths, np.split(windows, cuts), strict=True):
            np.save(path, part)
        files = ConcatDataset([FileDataset(path, cache_dir=folder) for path in paths])
        maps = ConcatDataset([np.load(path, mmap_mode="c") for path in paths])
        weights = [0.5, 0.31, 0.19]
        per_row = np.repeat(
            np.divide(weights, [*map(len, maps.datasets)]), [*map(len, maps.datasets)]
        )
        drawn = torch.utils.data.WeightedRandomSampler(per_row, len(maps))
        loaders = {
            "torch, WeightedRandomSampler": TorchLoader(maps, _BATCH, sampler=drawn),
            "torch, MixtureSampler": TorchLoader(
                maps, _BATCH, sampler=MixtureSampler(maps, weights)
            ),
            "liveloader, MixtureSampler": DataLoader(
                files, _BATCH, sampler=MixtureSampler(files, weights), seed=0
            ),
            "liveloader, shuffle=True (no mixture)": DataLoader(files, _BATCH, True, seed=0),
        }
        runs = {name: epoch_of(loader) for name, loader in loaders.items()}
        for warm_up in [*runs.values()] * 2:  # a second epoch loads the optional kernels
            warm_up()
        title = f"Three corpora, in batches of {_BATCH} × {_WINDOW} tokens"
        show(title, race(runs, options.rounds), next(iter(runs)), len(files))


class _ByHand(Dataset):
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((3, 32, 32), index / 1000), index % 10


def _unlike_parts(options: Options) -> None:
    dataset, count = ConcatDataset([cifar10(options.data, recipe()), _ByHand()]), 2560
    sampler = MixtureSampler(dataset, [0.9, 0.1], count)
    loaders = {
        "torch": TorchLoader(dataset, 128, sampler=sampler),
        "liveloader, the same rows as a list": DataLoader(dataset, 128, sampler=list(sampler)),
        "liveloader, MixtureSampler": DataLoader(dataset, 128, sampler=sampler),
    }
    for loader in loaders.values():
        list(itertools.islice(loader, 2))
    seconds = race({name: epoch_of(loader) for name, loader in loaders.items()}, options.rounds)
    show("Augmented CIFAR-10, with a tenth from a hand-written dataset", seconds, "torch", count)
