"""Train a small net with augmentation, change the batch size mid-epoch, and time both loaders.

It needs no download: the data is scikit-learn's digits, unless --cifar10 names a folder.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset, random_split
from torchvision.transforms import v2

from examples.cifar import LAYOUTS, open_cifar10
from liveloader import DataLoader, TransformedDataset

TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45], [0.27])]


def digits() -> tuple[Dataset, Dataset]:
    from sklearn.datasets import load_digits

    source = load_digits()
    images = torch.tensor(source.images * 15, dtype=torch.uint8).unsqueeze(1)
    train, test = random_split(TensorDataset(images, torch.tensor(source.target)), [0.8, 0.2])
    augment = v2.Compose([v2.RandomCrop(8, padding=1), *TO_FLOAT])
    return TransformedDataset(train, augment), TransformedDataset(test, v2.Compose(TO_FLOAT))


def cifar10(folder: Path) -> tuple[Dataset, Dataset]:
    augment = v2.Compose([v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), *TO_FLOAT])
    return open_cifar10(folder, augment), open_cifar10(folder, v2.Compose(TO_FLOAT), train=False)


def small_net() -> nn.Module:
    layers: list[nn.Module] = []
    for width in (16, 32, 64):
        layers += [nn.LazyConv2d(width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(10))


def train(model: nn.Module, loader: DataLoader, epochs: int) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(epochs):
        sizes = []
        for step, (images, labels) in enumerate(loader):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
            sizes.append(len(images))
            if (epoch, step) == (epochs // 2, 2):
                loader.batch_size = 128
        if epoch == epochs // 2:
            print(f"Epoch {epoch}, resized after its third batch: sizes {sizes[:6]} ...")


@torch.no_grad()
def accuracy(model: nn.Module, dataset: Dataset) -> float:
    model.eval()
    right = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(dataset, 256))
    return right / len(dataset)


def rate(loader: Iterable) -> float:
    """Samples a second, over whole epochs."""
    started, samples = time.perf_counter(), 0
    while time.perf_counter() - started < 1:
        samples += sum(len(labels) for _, labels in loader)
    return samples / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, help=f"a folder that holds {LAYOUTS}")
    parser.add_argument("--epochs", type=int, help="default: 20, or 2 on CIFAR-10")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    training, test = cifar10(arguments.cifar10) if arguments.cifar10 else digits()
    model, loader = small_net(), DataLoader(training, 32, shuffle=True, num_workers=2)
    model(test[0][0].expand(2, -1, -1, -1))  # gives the lazy layers their shapes
    train(model, loader, arguments.epochs or (2 if arguments.cifar10 else 20))
    print(f"Test accuracy: {accuracy(model, test):.1%}\n\n{loader.report()}\n")

    theirs, ours = (
        max(rate(kind(training, 128, shuffle=True, num_workers=count)) for count in (0, 2))
        for kind in (torch.utils.data.DataLoader, DataLoader)
    )
    print("Loading alone, at the better of 0 and 2 workers:")
    print(f"  torch      {theirs:10,.0f} samples/s")
    print(f"  liveloader {ours:10,.0f} samples/s, {ours / theirs:.0f}× as many")


if __name__ == "__main__":
    main()
