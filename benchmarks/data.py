"""CIFAR-10 from a folder, or random pixels of the same size and layout."""

from __future__ import annotations

import runpy
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import transforms
from torchvision.datasets import CIFAR10, VisionDataset

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


def plain() -> transforms.Compose:
    return transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def recipe() -> transforms.Compose:
    moves = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*moves, *plain().transforms])


def cifar10(folder: Path | None, transform: Any, train: bool = True) -> CIFAR10:
    """`folder` holds torchvision's download, or a `realdata.py` with a `cifar10` function."""
    if folder is not None and (folder / "realdata.py").exists():
        return runpy.run_path(str(folder / "realdata.py"))["cifar10"](train, transform)
    if folder is not None:
        return CIFAR10(folder, train, transform)
    count, rng = 50_000 if train else 10_000, np.random.default_rng(0)
    dataset = CIFAR10.__new__(CIFAR10)
    VisionDataset.__init__(dataset, "", transform=transform)
    dataset.data = rng.integers(0, 256, (count, 3, 32, 32), dtype=np.uint8).transpose(0, 2, 3, 1)
    dataset.targets = rng.integers(0, 10, count).tolist()
    return dataset
