"""Recognised datasets."""

from __future__ import annotations

import torch
from torch.utils.data import TensorDataset

from liveloader import DataLoader

from .data import cifar10, recipe
from .gil import show_gil
from .harness import WORKERS, Options, TorchLoader, epoch_of, race, show

_COUNTS = (0, WORKERS)
"""One worker is slower than either, for torch: it does the same work and then sends it."""


def _loaders(label: str, kind: type, dataset: object, size: int) -> dict:
    return {
        f"{label}, num_workers={count}": epoch_of(kind(dataset, size, True, num_workers=count))
        for count in _COUNTS
    }


def _best(seconds: dict[str, float], label: str) -> str:
    return min((name for name in seconds if name.startswith(f"{label},")), key=seconds.get)


def cifar(options: Options) -> None:
    dataset = cifar10(options.data, recipe())
    frozen = TensorDataset(*next(iter(DataLoader(dataset, len(dataset)))))
    contenders = {
        **_loaders("torch", TorchLoader, dataset, 128),
        **_loaders("torch on frozen tensors", TorchLoader, frozen, 128),
        **_loaders("liveloader", DataLoader, dataset, 128),
    }
    seconds = race(contenders, options.rounds)
    show("CIFAR-10 recipe, batch 128", seconds, _best(seconds, "torch"), len(dataset))
    ours = seconds[f"liveloader, num_workers={WORKERS}"]
    ratio = seconds[_best(seconds, "torch on frozen tensors")] / ours
    print(f"  liveloader with {WORKERS} workers against the best on frozen tensors: {ratio:.1f}×")
    show_gil({"liveloader": contenders[f"liveloader, num_workers={WORKERS}"]})


def table(options: Options) -> None:
    dataset = TensorDataset(torch.rand(1_000_000, 32))
    contenders = {
        **_loaders("torch", TorchLoader, dataset, 1024),
        **_loaders("liveloader", DataLoader, dataset, 1024),
    }
    seconds = race(contenders, options.rounds)
    show("TensorDataset of 1M × 32 floats, batch 1024", seconds, _best(seconds, "torch"), 10**6)
    show_gil({"liveloader": contenders[f"liveloader, num_workers={WORKERS}"]})
