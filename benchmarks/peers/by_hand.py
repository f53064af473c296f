"""Whole batches in NumPy and OpenCV, for the libraries that schedule work but bring no transforms.

Nothing here imports torch, so that spawned workers start quickly.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Arrays = tuple[np.ndarray, ...]


class Batches(Protocol):
    def __getitem__(self, indices: np.ndarray) -> Arrays: ...


class Normalize:
    def __init__(self, mean: np.ndarray, std: np.ndarray) -> None:
        self._scale = (1 / std).astype(np.float32)[:, None, None]
        self._shift = (mean / std).astype(np.float32)[:, None, None]

    def __call__(self, pixels: np.ndarray, out: np.ndarray) -> np.ndarray:
        out[...] = pixels
        out *= self._scale
        out -= self._shift
        return out


class Table:
    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        return (self._rows.take(indices, axis=0),)


def padded(images: np.ndarray) -> np.ndarray:
    """Channels first, with the border that `RandomCrop` would add to each sample."""
    planes = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    return np.pad(planes, ((0, 0), (0, 0), (4, 4), (4, 4)))


class Cifar:
    def __init__(self, images: np.ndarray, labels: np.ndarray, normalize: Normalize) -> None:
        self._images, self._labels, self._normalize = padded(images), labels, normalize

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        generator = np.random.default_rng()
        top, left = generator.integers(0, 9, (2, len(indices)))
        crops = sliding_window_view(self._images, (32, 32), (2, 3))[indices, :, top, left]
        flipped = generator.random(len(indices)) < 0.5
        crops[flipped] = crops[flipped, :, :, ::-1]
        return self._normalize(crops, np.empty(crops.shape, np.float32)), self._labels[indices]


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """The left, top, width and height of a `RandomResizedCrop`."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return (width - across) // 2, (height - down) // 2, across, down


class Photos:
    def __init__(self, paths: Sequence[str], labels: np.ndarray, normalize: Normalize) -> None:
        self._paths, self._labels, self._normalize = paths, labels, normalize

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        import cv2

        cv2.setNumThreads(0)
        batch = np.empty((len(indices), 3, 224, 224), np.float32)
        for index, out in zip(indices, batch, strict=True):
            image = cv2.imread(self._paths[index], cv2.IMREAD_COLOR_RGB)
            left, top, width, height = random_box(image.shape[1], image.shape[0])
            image = cv2.resize(image[top : top + height, left : left + width], (224, 224))
            if random.random() < 0.5:
                image = cv2.flip(image, 1)
            self._normalize(image.transpose(2, 0, 1), out)
        return batch, self._labels[indices]
