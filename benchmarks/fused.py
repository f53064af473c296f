"""Recognised datasets."""

from __future__ import annotations

import torch
from torch.utils.data import TensorDataset

from liveloader import DataLoader

from .data import cifar10, recipe
from .harness import WORKERS, Options, TorchLoader, epoch_of, race, show

_COUNTS = (0, 1, WORKERS)


def _loaders(label: str, kind: type, dataset: object, size: int, counts: tuple[int, ...]) -> dict:
    return {
        f"{label}, num_workers={count}": epoch_of(kind(dataset, size, True, num_workers=count))
        for count in counts
    }


def _best(seconds: dict[str, float], label: str) -> str:
    return min((name for name in seconds if name.startswith(f"{label},")), key=seconds.get)


def cifar(options: Options) -> None:
    dataset = cifar10(options.data, recipe())
    frozen = TensorDataset(*next(iter(DataLoader(dataset, len(dataset)))))
    contenders = {
        **_loaders("torch", TorchLoader, dataset, 128, _COUNTS),
        **_loaders("torch on frozen tensors", TorchLoader, frozen, 128, (0, WORKERS)),
        **_loaders("liveloader", DataLoader, dataset, 128, _COUNTS),
    }
    seconds = race(contenders, options.rounds)
    show("CIFAR-10 recipe, batch 128", seconds, _best(seconds, "torch"), len(dataset))
    ours = seconds[f"liveloader, num_workers={WORKERS}"]
    ratio = seconds[_best(seconds, "torch on frozen tensors")] / ours
    print(f"  liveloader with {WORKERS} workers against the best on frozen tensors: {ratio:.1f}×")


def table(options: Options) -> None:
    dataset = TensorDataset(torch.rand(1_000_000, 32))
    contenders = {
        **_loaders("torch", TorchLoader, dataset, 1024, (0, WORKERS)),
        **_loaders("liveloader", DataLoader, dataset, 1024, (0, WORKERS)),
    }
    seconds = race(contenders, options.rounds)
    show("TensorDataset of 1M × 32 floats, batch 1024", seconds, _best(seconds, "torch"), 10**6)
