"""The workloads, and what the files of the libraries share.

Such a file has a function for each workload that its library applies to. It takes the `Work` and
returns the `Ways` to write the loader, of which the fastest counts.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

from ..data import MEAN, STD, cifar10, recipe
from ..harness import Options
from ..pictures import photo_recipe, photo_root
from . import by_hand

Batch = Sequence[torch.Tensor]
Loader = Iterable[Batch]
Ways = dict[str, Callable[[], Loader]]

TITLES = {"cifar": "CIFAR-10", "photos": "Photos", "table": "Table"}
PIXEL_MEAN, PIXEL_STD = 255 * np.array(MEAN), 255 * np.array(STD)


@dataclass(frozen=True)
class Work:
    name: str
    dataset: Any
    """As a user of torch writes it."""
    batch_size: int
    shape: tuple[int, ...]
    keys: np.ndarray
    """The labels, or a table's first column, by which an epoch's order can be told."""
    scratch: Path

    def __len__(self) -> int:
        return len(self.keys)

    def by_hand(self) -> by_hand.Batches:
        normalize = by_hand.Normalize(PIXEL_MEAN, PIXEL_STD)
        if self.name == "cifar":
            return by_hand.Cifar(self.dataset.data, self.keys, normalize)
        if self.name == "photos":
            return by_hand.Photos([path for path, _ in self.dataset.samples], self.keys, normalize)
        return by_hand.Table(self.dataset.tensors[0].numpy())


@contextlib.contextmanager
def prepared(name: str, options: Options) -> Iterator[Work]:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if name == "cifar":
            images = cifar10(options.data, recipe())
            yield Work(name, images, 128, (3, 32, 32), np.array(images.targets), scratch)
        elif name == "photos":
            photos = ImageFolder(photo_root(options), photo_recipe())
            yield Work(name, photos, 64, (3, 224, 224), np.array(photos.targets), scratch)
        else:
            rows = torch.empty(1_000_000, 32)
            np.random.default_rng(0).random(dtype=np.float32, out=rows.numpy())
            yield Work(name, TensorDataset(rows), 1024, (32,), rows.numpy()[:, 0].copy(), scratch)


class Shuffled:
    """The indices of each batch, as arrays, which is far quicker than torch's `BatchSampler`."""

    def __init__(self, work: Work) -> None:
        self._count, self._size = len(work), work.batch_size

    def __iter__(self) -> Iterator[np.ndarray]:
        order = np.random.default_rng().permutation(self._count)
        return (order[start : start + self._size] for start in range(0, self._count, self._size))


class Endless:
    """Epochs from a stream that runs on, so that its workers start only once."""

    def __init__(
        self, stream: Iterator[Batch], work: Work, close: Callable[[], None] = lambda: None
    ) -> None:
        self._stream, self._count, self.position, self.close = stream, len(work), 0, close

    def __iter__(self) -> Iterator[Batch]:
        """Runs to the end of the stream's current epoch."""
        while True:
            batch = next(self._stream)
            self.position = (self.position + len(batch[0])) % self._count
            yield batch
            if not self.position:
                return


def tensors(arrays: Iterable[np.ndarray]) -> Batch:
    return [torch.from_numpy(array) for array in arrays]
