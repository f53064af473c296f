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

from examples.common import CIFAR_HELP, accuracy, learn, pictures, small_net
from examples.options import positive
from liveloader import DataLoader


def train(model: nn.Module, loader: DataLoader, epochs: int) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(epochs):
        sizes = []
        for step, (images, labels) in enumerate(loader):
            learn(model, optimiser, images, labels)
            sizes.append(len(images))
            if (epoch, step) == (epochs // 2, 2):
                loader.batch_size = 128
        if epoch == epochs // 2:
            print(f"Epoch {epoch}, resized after its third batch: sizes {sizes[:6]} ...")


def rate(loader: Iterable) -> float:
    """Samples a second, over whole epochs."""
    started, samples = time.perf_counter(), 0
    while time.perf_counter() - started < 1:
        samples += sum(len(labels) for _, labels in loader)
    return samples / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, help=CIFAR_HELP)
    parser.add_argument("--epochs", type=positive, help="default: 20, or 2 on CIFAR-10")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    training, test = pictures(arguments.cifar10)
    model = small_net(test[0][0].shape)
    loader = DataLoader(training, 32, shuffle=True, num_workers=2)
    train(model, loader, arguments.epochs or (2 if arguments.cifar10 else 20))
    print(f"Test accuracy: {accuracy(model, DataLoader(test, 256)):.1%}\n\n{loader.report()}\n")

    theirs, ours = (
        max(rate(kind(training, 128, shuffle=True, num_workers=count)) for count in (0, 2))
        for kind in (torch.utils.data.DataLoader, DataLoader)
    )
    print("Loading alone, at the better of 0 and 2 workers:")
    print(f"  torch      {theirs:10,.0f} samples/s")
    print(f"  liveloader {ours:10,.0f} samples/s, {ours / theirs:.0f}× as many")


if __name__ == "__main__":
    main()
