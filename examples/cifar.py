"""CIFAR-10 from a folder, for the demo and the benchmarks."""

from __future__ import annotations

import functools
import io
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision.datasets import CIFAR10, VisionDataset

LAYOUTS = (
    "torchvision's download (cifar-10-batches-py), or pictures in a folder for each class under "
    "train/ and test/, or in cifar10-train.tar.gz and cifar10-test.tar.gz"
)


def open_cifar10(folder: Path, transform: Any, train: bool = True) -> CIFAR10:
    if (folder / CIFAR10.base_folder).exists():
        return CIFAR10(folder, train, transform)
    return from_arrays(*_decoded(folder, "train" if train else "test"), transform)


def from_arrays(images: np.ndarray, labels: list[int], transform: Any) -> CIFAR10:
    """torchvision's own class. Its constructor would take nothing but the original files."""
    dataset = CIFAR10.__new__(CIFAR10)
    VisionDataset.__init__(dataset, "", transform=transform)
    dataset.data, dataset.targets = images, labels
    return dataset


@functools.cache
def _decoded(folder: Path, split: str) -> tuple[np.ndarray, list[int]]:
    images, names = [], []
    for path, content in _pictures(folder, split):
        if path.suffix.lower() in (".jpg", ".jpeg", ".png") and not path.name.startswith("."):
            images.append(np.asarray(Image.open(io.BytesIO(content)).convert("RGB")))
            names.append(path.parent.name)
    if not images:
        raise SystemExit(f"There is no CIFAR-10 {split} set in {folder}. It should hold {LAYOUTS}.")
    return np.stack(images), np.unique(names, return_inverse=True)[1].tolist()


def _pictures(folder: Path, split: str) -> Iterator[tuple[Path, bytes]]:
    if (archive := folder / f"cifar10-{split}.tar.gz").exists():
        with tarfile.open(archive) as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                yield Path(member.name), tar.extractfile(member).read()
    else:
        yield from ((path, path.read_bytes()) for path in sorted(folder.glob(f"{split}/*/*.*")))
