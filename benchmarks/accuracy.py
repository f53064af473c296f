"""A small CNN on real CIFAR-10, through either loader. It needs --data, and takes a while."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
from torch import nn

from liveloader import DataLoader

from .data import cifar10, plain, recipe
from .harness import Options, TorchLoader

_EPOCHS = 3


def _block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


def _train(kind: type, train: Any, test: Any, seed: int) -> float:
    torch.manual_seed(seed)
    layers = [*_block(3, 16, 2), *_block(16, 32, 2), *_block(32, 64, 2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    loader = kind(train, 128, shuffle=True)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, _EPOCHS * len(loader))
    for _ in range(_EPOCHS):
        for images, labels in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        return sum(int((model(x).argmax(1) == y).sum()) for x, y in kind(test, 500)) / len(test)


def accuracy(options: Options) -> None:
    if options.data is None:
        raise SystemExit("accuracy needs real images: pass --data with a CIFAR-10 folder")
    torch.set_num_threads(1)
    train, test = cifar10(options.data, recipe()), cifar10(options.data, plain(), train=False)
    print(f"\nTest accuracy after {_EPOCHS} epochs, for each seed")
    for name, kind in (("torch", TorchLoader), ("liveloader", DataLoader)):
        started = time.perf_counter()
        scores = [_train(kind, train, test, seed) for seed in range(options.rounds)]
        each = " ".join(f"{score:.2%}" for score in scores)
        seconds = (time.perf_counter() - started) / options.rounds
        print(f"  {name:<12}{each}; mean {statistics.mean(scores):.2%}; {seconds:.0f} s a run")
