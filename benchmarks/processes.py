"""Hand-written datasets, on worker processes."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from liveloader import DataLoader

from .data import cifar10, recipe
from .harness import WORKERS, Options, TorchLoader, against_torch, epoch_of, race, show


class Computed(torch.utils.data.Dataset):
    def __init__(self, length: int, sample: Callable[[int], Any]) -> None:
        self.length, self.sample = length, sample

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.sample(index)


class OwnCifar(torch.utils.data.Dataset):
    def __init__(self, options: Options) -> None:
        stock = cifar10(options.data, None)
        self.images, self.labels, self.transform = stock.data, stock.targets, recipe()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def ready_made(length: int, *shape: int) -> Computed:
    stock = list(torch.rand(64, *shape))
    return Computed(length, lambda index: (stock[index % len(stock)], index))


def transport(options: Options) -> None:
    large, small = ready_made(12_800, 3, 224, 224), ready_made(200_000, 128)
    against_torch("Ready-made 3×224×224 floats, batch 64", large, options, batch_size=64)
    against_torch("Ready-made 128 floats, batch 32", small, options, batch_size=32)


def handwritten(options: Options) -> None:
    title = "A hand-written dataset around the CIFAR-10 recipe, batch 128"
    against_torch(title, OwnCifar(options), options, batch_size=128, shuffle=True)


def overhead(options: Options) -> None:
    """Work that we cannot speed up, and must not slow down."""
    python = Computed(6400, lambda index: sum(i * i for i in range(index, index + 5000)))
    strings = Computed(200_000, lambda index: f"sample {index} " * 20)
    ragged = Computed(50_000, lambda index: {"tokens": list(range(index % 200)), "id": index})
    against_torch("Pure-Python work, batch 32", python, options, batch_size=32)
    against_torch("Strings, batch 32", strings, options, batch_size=32)
    against_torch("Ragged dicts, batch 32", ragged, options, batch_size=32, collate_fn=list)

    for title, dataset in (("128 floats", ready_made(50_000, 128)), ("CIFAR", OwnCifar(options))):
        peeks = {
            name: lambda k=kind, d=dataset: next(iter(k(d, 32, True, num_workers=WORKERS)))
            for name, kind in (("torch", TorchLoader), ("liveloader", DataLoader))
        }
        show(f"Start, first batch and stop: {title}", race(peeks, options.rounds), "torch")


class Tokens(torch.utils.data.Dataset):
    def __init__(self, path: Path) -> None:
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // 1024

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.tokens[index * 1024 : index * 1024 + 1025].astype(np.int64))


def seeded(options: Options) -> None:
    """What `seed=` costs a dataset that is quick and draws nothing."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokens.bin")
        np.random.default_rng(0).integers(50_000, size=50_000_000, dtype=np.uint16).tofile(path)
        dataset = Tokens(path)
        for workers in (0, WORKERS):
            loaders = {
                "torch": TorchLoader(dataset, 32, True, num_workers=workers),
                "liveloader": DataLoader(dataset, 32, True, num_workers=workers),
                "with seed=": DataLoader(dataset, 32, True, num_workers=workers, seed=0),
            }
            seconds = race({name: epoch_of(each) for name, each in loaders.items()}, options.rounds)
            title = f"Windows of 1,025 memory-mapped tokens, batch 32, {workers} workers"
            show(title, seconds, "torch", len(dataset))
