"""Train two models at different batch sizes from one loader that somebody else made.

The data is scikit-learn's digits, unless --cifar10 names a folder.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from examples.common import CIFAR_HELP, accuracy, learn, pictures, small_net
from examples.options import positive
from liveloader import clone


def train_each(
    models: Sequence[nn.Module], batch_sizes: Sequence[int], loader: Iterable, epochs: int
) -> None:
    """A library's function: it knows neither the loader's class nor how it was made."""
    # Clone first, so that a loader whose size cannot change is refused before any training.
    loaders = [clone(loader, batch_size=size) for size in batch_sizes]
    for model, batches in zip(models, loaders, strict=True):
        optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(epochs):
            for images, labels in batches:
                learn(model, optimiser, images, labels)
        print(f"Trained on a {type(batches).__name__} of {len(batches)} batches an epoch")


class ProjectLoader(DataLoader):
    """The caller's own class, whose constructor takes no batch size."""

    def __init__(self, dataset: Dataset, seed: int) -> None:
        sampler = RandomSampler(dataset, generator=torch.Generator().manual_seed(seed))
        super().__init__(dataset, batch_size=64, sampler=sampler, drop_last=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, help=CIFAR_HELP)
    parser.add_argument("--epochs", type=positive, help="default: 5, or 1 on CIFAR-10")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    training, test = pictures(arguments.cifar10)
    loader, sizes = ProjectLoader(training, seed=0), (32, 128)
    models = [small_net(test[0][0].shape) for _ in sizes]
    train_each(models, sizes, loader, arguments.epochs or (1 if arguments.cifar10 else 5))
    for model, size in zip(models, sizes, strict=True):
        print(f"Batch size {size:3}: test accuracy {accuracy(model, DataLoader(test, 256)):.1%}")

    unused = ProjectLoader(training, seed=0)
    same = list(loader.batch_sampler) == list(unused.batch_sampler)
    print(f"The caller's loader has batch size {loader.batch_size}, and its order is kept: {same}")


if __name__ == "__main__":
    main()
