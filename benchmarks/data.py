"""CIFAR-10 from a folder, or random pixels of the same size and layout."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from torchvision import transforms
from torchvision.datasets import CIFAR10

from examples.cifar import from_arrays, open_cifar10

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


def plain() -> transforms.Compose:
    return transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def recipe() -> transforms.Compose:
    moves = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*moves, *plain().transforms])


def cifar10(folder: Path | None, transform: Any, train: bool = True) -> CIFAR10:
    if folder is not None:
        return open_cifar10(folder, transform, train)
    count, rng = 50_000 if train else 10_000, np.random.default_rng(0)
    images = rng.integers(0, 256, (count, 3, 32, 32), dtype=np.uint8).transpose(0, 2, 3, 1)
    return from_arrays(images, rng.integers(0, 10, count).tolist(), transform)
